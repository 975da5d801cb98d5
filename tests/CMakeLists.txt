find_package(GTest REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/guest.cmake)

set(VERBSHIM_OTHER_RDMA_CORES "" CACHE STRING
    "Prefixes that hold other releases of rdma-core to test, the newest last")
set(VERBSHIM_OTHER_LIBFABRIC "" CACHE STRING "With those, a prefix that holds libfabric 2.6")

# One unit per target: parsing the headers takes longer than compiling the tests.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

add_subdirectory(support)
add_subdirectory(sim)
add_subdirectory(verbs)
add_subdirectory(fabric)
add_subdirectory(unit)
add_subdirectory(failover)
add_subdirectory(gaps)
add_subdirectory(models)
add_subdirectory(admin)
add_subdirectory(operations)
add_subdirectory(bench)
add_subdirectory(bench/instructions)
add_subdirectory(vm)
