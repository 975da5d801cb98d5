add_library(verbshim_srq_rig STATIC process.cpp rig.cpp switchboard.cpp)
target_link_libraries(verbshim_srq_rig PUBLIC verbshim_test_support PkgConfig::rdmacm)

add_executable(srq_tests
  delivery_test.cpp emulation_test.cpp errors_test.cpp events_test.cpp kernel_test.cpp
  process_test.cpp untuned_test.cpp)
target_link_libraries(srq_tests PRIVATE verbshim_srq_rig GTest::gtest_main)
# Optimising test bodies would take longer than running them.
target_compile_options(srq_tests PRIVATE -O0)

add_executable(srq_differential differential.cpp world.cpp)
target_link_libraries(srq_differential PRIVATE verbshim_srq_rig)

set(needs_kernel "Connected*:Iwarp*:Kernel*:Pinned*:Untuned*")
verbshim_sim_test(srq COMMAND srq_tests --gtest_brief=1 --gtest_filter=-${needs_kernel})
# ionic discards the completions of a queue pair that is reset, and makes each through the hooks.
verbshim_sim_test(srq.ionic COMMAND srq_tests --gtest_brief=1 --gtest_filter=-${needs_kernel}
                  ENVIRONMENT SIM_PERSONALITY=ionic)

verbshim_guest_test(srq suite.sh)
