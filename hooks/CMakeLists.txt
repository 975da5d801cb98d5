add_library(verbshim_hooks STATIC
  ah.cpp
  cm.cpp
  context.cpp
  cq.cpp
  cq_ex.cpp
  cq_proxy.cpp
  cq_table.cpp
  descriptors.cpp
  device.cpp
  mr.cpp
  object_table.cpp
  qp.cpp
  qp_creation.cpp
  qp_ex.cpp
  qp_records.cpp
  registry.cpp
  srq.cpp
  xrcd.cpp)
target_link_libraries(verbshim_hooks PUBLIC verbshim_emul PRIVATE verbshim_settings)
set_target_properties(verbshim_hooks PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# The kernel's header for rdma_cm and librdmacm's define the same names.
set_source_files_properties(cm.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
