# Stores to a doorbell page are decoded as x86-64, and a sanitizer handles faults itself.
if(VERBSHIM_SANITIZE OR CMAKE_CROSSCOMPILING OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

add_library(verbshim_models MODULE
  doorbells.cpp erdma.cpp fabric.cpp ionic.cpp irdma.cpp mana.cpp netlink.cpp qp_states.cpp
  rdma_cm.cpp system_calls.cpp transport.cpp uverbs.cpp uverbs_ioctl.cpp uverbs_write.cpp
  ../sim/event_pipe.cpp)
target_link_libraries(verbshim_models PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The adapters' files use the same names for different things.
set_source_files_properties(erdma.cpp ionic.cpp irdma.cpp mana.cpp rdma_cm.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(verbshim_models PRIVATE -O1)
