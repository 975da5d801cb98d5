# Optimising these would cost more build time than it saves in running them.
add_compile_options(-O0 -g1)
add_compile_definitions(
  "PLUGIN_PATH=\"$<TARGET_FILE:verbshim>\"" "DEVICE_PATH=\"$<TARGET_FILE:verbshim_sim>\"")

add_executable(unit_tests
  cm_peer.cpp failure_test.cpp fixture.cpp hooking_test.cpp manual_clock.cpp mock_link.cpp
  process_test.cpp rd_address_test.cpp rd_infiniband_test.cpp
  rd_swarm_test.cpp rigs.cpp simulator_test.cpp
  srq_device_test.cpp srq_model_test.cpp swarm.cpp wire_fuzz_test.cpp
  pool/acceptor_test.cpp pool/connection_cache_test.cpp pool/connector_test.cpp
  pool/frame_supply_test.cpp pool/path_table_test.cpp pool/ports_test.cpp
  pool/frame_writer_test.cpp pool/linger_test.cpp pool/mock_peer.cpp pool/rx_flow_table_test.cpp
  pool/datagram_path_test.cpp pool/raw_test.cpp pool/send_queue_test.cpp
  pool/slot_arbiter_test.cpp pool/transport_test.cpp pool/tx_flow_table_test.cpp
  pool/ud_fallback_test.cpp pool/watchdog_test.cpp)
target_link_libraries(unit_tests PRIVATE
  verbshim_sim verbshim_loader verbshim_test_support GTest::gtest ${CMAKE_DL_LIBS})
if(CMAKE_CROSSCOMPILING)
  target_compile_definitions(unit_tests PRIVATE UNDER_QEMU_USER)
endif()
add_dependencies(unit_tests verbshim)
add_dependencies(sim_tests unit_tests)
add_dependencies(cross_tests unit_tests)

# unit_test(NAME FILTER) runs the GoogleTest cases that FILTER selects.
function(unit_test name filter)
  add_test(NAME unit.${name} COMMAND unit_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(unit.${name} PROPERTIES LABELS "sim;cross" TIMEOUT 600)
  if(VERBSHIM_SANITIZE OR CMAKE_CROSSCOMPILING)
    set_tests_properties(unit.${name} PROPERTIES
      ENVIRONMENT "TEST_INSTRUMENTED=1;TSAN_OPTIONS=die_after_fork=0:intercept_tls_get_addr=0")
  endif()
endfunction()

unit_test(hooking Hooking.*)
unit_test(simulator Simulator.*)
unit_test(srq Srq*)
foreach(engine Srq Rd Xrc)
  string(TOLOWER ${engine} name)
  unit_test(failing_call.${name} FailingCall*.*In${engine}/*)
endforeach()
unit_test(threads Threads.*)
unit_test(process Process.*)
unit_test(rd Rd*)
unit_test(pool Pool*)
unit_test(fuzz Fuzz*)

# Parts of the plugin that need no device.
add_executable(part_tests
  parts/connection_manager_test.cpp parts/connection_quota_test.cpp parts/depth_policy_test.cpp
  parts/frame_channel_test.cpp parts/frame_ring_test.cpp parts/housekeeping_test.cpp
  parts/listeners_test.cpp parts/lock_test.cpp parts/rendezvous_test.cpp parts/tx_scheduler_test.cpp)
target_link_libraries(part_tests PRIVATE verbshim_emul GTest::gtest_main)
add_dependencies(unit_tests part_tests)
add_test(NAME unit.parts COMMAND part_tests --gtest_brief=1)
set_tests_properties(unit.parts PROPERTIES LABELS "sim;cross")

# These replace dlsym and operator new, as the sanitizers do.
if(NOT VERBSHIM_SANITIZE)
  target_sources(unit_tests PRIVATE heap_test.cpp)
  unit_test(heap Heap.*)

  add_executable(loader_tests loader_test.cpp)
  target_link_libraries(loader_tests PRIVATE PkgConfig::ibverbs GTest::gtest_main ${CMAKE_DL_LIBS})
  set_target_properties(loader_tests PROPERTIES ENABLE_EXPORTS ON)
  add_dependencies(loader_tests verbshim verbshim_sim)
  add_dependencies(unit_tests loader_tests)
  add_test(NAME unit.loader COMMAND loader_tests --gtest_brief=1)
  add_test(NAME unit.no_exports COMMAND ${CMAKE_NM} --dynamic --defined-only $<TARGET_FILE:verbshim>)
  set_tests_properties(unit.no_exports PROPERTIES FAIL_REGULAR_EXPRESSION "[a-zA-Z]")
  set_tests_properties(unit.loader unit.no_exports PROPERTIES LABELS "sim;cross")
endif()

if(NOT VERBSHIM_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  set(valgrind valgrind -q --fair-sched=yes --error-exitcode=1)
  add_test(NAME unit.valgrind COMMAND
    ${valgrind} --leak-check=full --errors-for-leak-kinds=definite --show-leak-kinds=definite
    $<TARGET_FILE:unit_tests> --gtest_brief=1
    --gtest_filter=-Heap.*:Threads.*:Process.*:*4096:*InRd/erdma:*InXrc/erdma)
  # In a forked child, what the parent's other threads were holding looks leaked. ASan checks these
  # for leaks instead.
  add_test(NAME unit.valgrind.process COMMAND
    ${valgrind} --leak-check=no $<TARGET_FILE:unit_tests> --gtest_brief=1 --gtest_filter=Process.*)
  set_tests_properties(unit.valgrind unit.valgrind.process PROPERTIES
    ENVIRONMENT TEST_INSTRUMENTED=1 LABELS valgrind TIMEOUT 900)
endif()
