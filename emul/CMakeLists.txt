add_library(verbshim_log STATIC log.cpp)

add_library(verbshim_emul STATIC
  address.cpp
  async_events.cpp
  capabilities.cpp
  cm.cpp
  completion_queue.cpp
  cq_notifier.cpp
  device.cpp
  engine.cpp
  gaps/backing_cq.cpp
  gaps/growable_cq.cpp
  gaps/inline_sender.cpp
  gaps/plain_qp.cpp
  lock.cpp
  loopback.cpp
  pool/accepting.cpp
  pool/acks.cpp
  pool/connecting.cpp
  pool/connection.cpp
  pool/endpoints.cpp
  pool/grh.cpp
  pool/linger.cpp
  pool/listeners.cpp
  pool/places.cpp
  pool/plain.cpp
  pool/pool.cpp
  pool/quota.cpp
  pool/receiving.cpp
  pool/runs.cpp
  pool/send_queue.cpp
  pool/sending.cpp
  pool/upkeep.cpp
  qp_states.cpp
  queue_pair.cpp
  rd/addresses.cpp
  rd/rd_qp.cpp
  reactor.cpp
  regions.cpp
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
  work_batch.cpp
  xrc/domain.cpp
  xrc/rendezvous.cpp
  xrc/sender_qp.cpp
  xrc/target_qp.cpp
  xrc/target_table.cpp
  xrc/xrc_srq.cpp)
target_include_directories(verbshim_emul SYSTEM PUBLIC ${rdmacm_INCLUDE_DIRS})
target_link_libraries(verbshim_emul
  PUBLIC verbshim_log PkgConfig::ibverbs Threads::Threads ${CMAKE_DL_LIBS})

# The plugin binds its imports at load, so a call needs no stub. On ppc64el, GCC 12 makes a plugin
# that crashes with this option.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(verbshim_emul PUBLIC -fno-plt)
endif()

# Each folder is compiled as one unit: the data path inlines across its files, and builds are quick.
set_target_properties(verbshim_emul PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources verbshim_emul SOURCES)
foreach(source IN LISTS sources)
  get_filename_component(folder ${source} DIRECTORY)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP emul_${folder})
endforeach()
