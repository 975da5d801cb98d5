# Counters, metrics, the log and the background threads: what an operator sees and steers.
target_sources(admin_tests PRIVATE log_test.cpp thread_placement_test.cpp)
# This one needs the simulated device's fixture, and runs as part of unit.srq.
target_sources(unit_tests PRIVATE srq_counters_test.cpp)
target_link_libraries(unit_tests PRIVATE verbshim_counter_reader)

if(CMAKE_CROSSCOMPILING OR VERBSHIM_SANITIZE)
  return()
endif()
add_compile_options(-O0 -g1)

add_executable(counter_source counter_source.cpp)
target_link_libraries(counter_source PRIVATE verbshim_common)
add_test(NAME operations.stats COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/stats_test.py)
set_tests_properties(operations.stats PROPERTIES LABELS command
                     ENVIRONMENT TEST_BUILD=${PROJECT_BINARY_DIR})

# guest.sh runs these, as part of the suite tests/admin/guest.sh.
add_executable(daemon_tests daemon_test.cpp)
target_link_libraries(daemon_tests PRIVATE verbshim_test_support GTest::gtest_main)
