add_executable(failover_tests
  cuts_test.cpp machines.cpp memory_test.cpp moves_test.cpp ../unit/manual_clock.cpp)
target_link_libraries(failover_tests PRIVATE
  verbshim_sim verbshim_loader fabric_support GTest::gtest_main ${CMAKE_DL_LIBS})
# Optimising test bodies would take longer than running them.
target_compile_options(failover_tests PRIVATE -O0 -g1)

if(VERBSHIM_SANITIZE)
  set(scale ENVIRONMENT TEST_INSTRUMENTED=1)
endif()
verbshim_sim_test(failover.cuts COMMAND failover_tests --gtest_brief=1 --gtest_filter=Cuts.* ${scale})
verbshim_sim_test(failover.moves COMMAND failover_tests --gtest_brief=1 --gtest_filter=-Cuts.* ${scale})

verbshim_guest_test(failover suite.sh TIMEOUT 1200)
