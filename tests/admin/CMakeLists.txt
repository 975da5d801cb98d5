add_executable(admin_tests counters_test.cpp settings_test.cpp)
target_link_libraries(admin_tests PRIVATE verbshim_counter_reader verbshim_settings
                      GTest::gtest_main)
target_compile_definitions(admin_tests PRIVATE SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
add_test(NAME admin.unit COMMAND admin_tests)
set_tests_properties(admin.unit PROPERTIES LABELS "sim;cross")
add_dependencies(sim_tests admin_tests)
add_dependencies(cross_tests admin_tests)

if(CMAKE_CROSSCOMPILING OR VERBSHIM_SANITIZE)
  return()
endif()

add_test(NAME admin.command COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/command_test.py)
set_tests_properties(admin.command PROPERTIES LABELS command
                     ENVIRONMENT TEST_BUILD=${PROJECT_BINARY_DIR})

if(TARGET verbshim_models)
  add_test(NAME admin.settings_status COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/settings_status_test.py)
  set_tests_properties(admin.settings_status PROPERTIES LABELS command
                       ENVIRONMENT TEST_BUILD=${PROJECT_BINARY_DIR})
endif()

# It runs on a model of an adapter, under a second release of rdma-core.
if(VERBSHIM_OTHER_RDMA_CORES AND TARGET verbshim_models)
  list(GET VERBSHIM_OTHER_RDMA_CORES -1 newest)
  add_test(NAME admin.loading COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/loading_test.py)
  set_tests_properties(admin.loading PROPERTIES LABELS command
                       ENVIRONMENT "TEST_BUILD=${PROJECT_BINARY_DIR};TEST_RDMA_CORE=${newest}")
endif()

set(packages ${PROJECT_BINARY_DIR}/packages)
add_test(NAME admin.packages COMMAND ${PROJECT_SOURCE_DIR}/packaging/build-packages ${packages})
add_test(NAME admin.clone
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install-clone ${PROJECT_BINARY_DIR}/clone.tar)
set_tests_properties(admin.packages admin.clone PROPERTIES
                     LABELS packages FIXTURES_SETUP packages RUN_SERIAL ON)
set_tests_properties(admin.clone PROPERTIES DEPENDS admin.packages)

foreach(architecture arm64 ppc64el)
  add_test(NAME admin.${architecture}
           COMMAND ${PROJECT_SOURCE_DIR}/packaging/cross-test ${architecture}
                   ${PROJECT_BINARY_DIR}/cross-${architecture})
  set_tests_properties(admin.${architecture} PROPERTIES LABELS architectures)
endforeach()

verbshim_guest_test(admin suite.sh)
set_tests_properties(guest.admin PROPERTIES FIXTURES_REQUIRED packages)
