add_executable(unit_tests cm_peer.cpp simulator_test.cpp)
target_link_libraries(unit_tests PRIVATE verbshim_sim verbshim_test_support GTest::gtest_main)
add_test(NAME unit.simulator COMMAND unit_tests --gtest_filter=Simulator.*)
set_tests_properties(unit.simulator PROPERTIES LABELS sim)
