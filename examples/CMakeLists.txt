add_library(example_endpoint OBJECT endpoint.c)
target_link_libraries(example_endpoint PUBLIC PkgConfig::ibverbs)

foreach(example large_message rdma_read rdma_write atomic)
  add_executable(rd_${example} ${example}.c)
  target_link_libraries(rd_${example} PRIVATE example_endpoint)
endforeach()
