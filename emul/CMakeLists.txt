add_library(verbshim_emul STATIC
  device/address.cpp
  device/capabilities.cpp
  device/device.cpp
  device/device_ops.cpp
  device/loopback.cpp
  device/rdma_cm.cpp
  device/standby_device.cpp
  context/async_events.cpp
  context/memory_mirror.cpp
  context/regions.cpp
  progress/backing_cq.cpp
  progress/completion_queue.cpp
  progress/cq_notifier.cpp
  progress/engine.cpp
  progress/fallback_event.cpp
  progress/growable_cq.cpp
  progress/reactor.cpp
  qp/inline_sender.cpp
  qp/qp_states.cpp
  qp/queue_pair.cpp
  qp/work_batch.cpp
  cm/connection_manager.cpp
  cm/infiniband.cpp
  cm/listeners.cpp
  srq/bounce_allocator.cpp
  srq/bounce_pool.cpp
  srq/bounce_receiver.cpp
  srq/bounce_receiver_control.cpp
  srq/depth_planner.cpp
  srq/depth_policy.cpp
  srq/lender.cpp
  srq/loopback_copier.cpp
  srq/member_qp.cpp
  srq/pool_delivery.cpp
  srq/qp_error_monitor.cpp
  srq/receive_queue.cpp
  srq/recv_wqe_queue.cpp
  srq/refiller.cpp
  srq/rnr_override.cpp
  srq/shared_queue.cpp
  srq/staged_qp.cpp
  srq/staging_budget.cpp
  srq/staging_controller.cpp
  srq/write_marks.cpp
  transport/datagram_path.cpp
  transport/datagram_peers.cpp
  transport/datagram_socket.cpp
  transport/frame_channel.cpp
  transport/frame_ring.cpp
  transport/frame_slab.cpp
  transport/frame_writer.cpp
  transport/grh.cpp
  transport/path_table.cpp
  transport/raw_receiver.cpp
  transport/raw_sender.cpp
  transport/rendezvous.cpp
  transport/rx_flow_table.cpp
  transport/send_queue.cpp
  transport/standby_keys.cpp
  transport/transport.cpp
  transport/tx_flow_acks.cpp
  transport/tx_flow_table.cpp
  transport/ud_fallback.cpp
  pool/acceptor.cpp
  pool/connection_cache.cpp
  pool/connector.cpp
  pool/datagram_setup.cpp
  pool/frame_balancer.cpp
  pool/frame_supply.cpp
  pool/linger.cpp
  pool/path_monitor.cpp
  pool/pool.cpp
  pool/slot_arbiter.cpp
  pool/watchdog.cpp
  rd/rd_qp.cpp
  xrc/domain.cpp
  xrc/domain_locator.cpp
  xrc/sender_qp.cpp
  xrc/target_table.cpp
  xrc/window_queue.cpp
  xrc/xrc_srq.cpp)
target_include_directories(verbshim_emul SYSTEM PUBLIC ${rdmacm_INCLUDE_DIRS})
target_link_libraries(verbshim_emul
  PUBLIC verbshim_common PkgConfig::ibverbs ${CMAKE_DL_LIBS} PRIVATE PkgConfig::netlink)

# The plugin binds its imports at load, so a call needs no stub. On ppc64el, GCC 12 makes a plugin
# that crashes with this option.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(verbshim_emul PUBLIC -fno-plt)
endif()

# Folders are compiled in a few units: the data path inlines across their files, and builds are quick.
set_target_properties(verbshim_emul PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources verbshim_emul SOURCES)
foreach(source IN LISTS sources)
  get_filename_component(folder ${source} DIRECTORY)
  string(REGEX REPLACE "^(device|context|progress|qp)$" base unit ${folder})
  string(REGEX REPLACE "^(cm|transport)$" pool unit ${unit})
  string(REGEX REPLACE "^(rd|xrc)$" services unit ${unit})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP emul_${unit})
endforeach()
