add_library(fabric_support STATIC
  mailbox.cpp node.cpp posting.cpp processes.cpp rd_endpoint.cpp xrc_endpoint.cpp)
target_link_libraries(fabric_support PUBLIC verbshim_test_support)

add_executable(fabric_tests
  rd_datagram_test.cpp rd_delivery_test.cpp rd_rdma_test.cpp
  xrc_objects_test.cpp xrc_requests_test.cpp xrc_windows_test.cpp)
add_executable(fabric_process_tests rd_processes_test.cpp xrc_processes_test.cpp)
foreach(program fabric_tests fabric_process_tests)
  target_link_libraries(${program} PRIVATE fabric_support GTest::gtest_main)
  # Optimising test bodies would take longer than running them.
  target_compile_options(${program} PRIVATE -O0)
endforeach()

add_executable(rd_traffic rd_traffic.cpp)
target_link_libraries(rd_traffic PRIVATE fabric_support)

add_library(connection_killer MODULE connection_killer.cpp)
target_link_libraries(connection_killer PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# The guest runs the suites that are left out here.
verbshim_sim_test(fabric.rd COMMAND fabric_tests --gtest_brief=1
                  --gtest_filter=Rd*-RdReusedNumber.*:RdUnderFire.*)
verbshim_sim_test(fabric.xrc COMMAND fabric_tests --gtest_brief=1 --gtest_filter=*Xrc*)
verbshim_sim_test(fabric.infiniband COMMAND fabric_tests --gtest_brief=1
                  --gtest_filter=RdDelivery.*:RdRdma*:*XrcOperations*
                  ENVIRONMENT SIM_PERSONALITY=infiniband TEST_GID_INDEX=0 VERBSHIM_XRC=always)

verbshim_guest_test(fabric suite.sh TIMEOUT 1200)
