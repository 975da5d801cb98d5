if(CMAKE_CROSSCOMPILING OR VERBSHIM_SANITIZE)
  return()
endif()

add_executable(bench_shared_locks shared_locks.cpp)
target_link_libraries(bench_shared_locks PRIVATE fabric_support Threads::Threads)
verbshim_sim_test(bench.shared_locks COMMAND bench_shared_locks)

# Without libfabric and UCX the rest still builds, and the test that needs this program fails.
pkg_check_modules(peers IMPORTED_TARGET libfabric ucx)
if(peers_FOUND)
  add_executable(bench_traffic
    end.cpp libfabric_link.cpp link.cpp peers.cpp scale.cpp traffic.cpp ucx_link.cpp verbs_link.cpp)
  target_link_libraries(bench_traffic PRIVATE fabric_support PkgConfig::peers ${CMAKE_DL_LIBS})
endif()

# What scripts/bench runs, apart from the instruction counts.
add_custom_target(bench)
add_dependencies(bench bench_shared_locks rd_traffic verbshim verbshim_sim)
if(peers_FOUND)
  add_dependencies(bench bench_traffic)
endif()
file(GENERATE OUTPUT paths.json CONTENT [[{
  "locks": "$<TARGET_FILE:bench_shared_locks>",
  "plugin": "$<TARGET_FILE:verbshim>",
  "device": "$<TARGET_FILE:verbshim_sim>"
}
]])

add_test(NAME guest.bench
  COMMAND /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/report/benchmark.py
          --build ${PROJECT_BINARY_DIR} --runs 2 --case-ms 1 --slice-ms 10 smoke)
set_tests_properties(guest.bench PROPERTIES LABELS guest RUN_SERIAL ON TIMEOUT 900)
