add_library(verbshim_test_support STATIC
  device.cpp fork.cpp payload.cpp queue_pair.cpp threads.cpp wait.cpp)
target_link_libraries(verbshim_test_support PUBLIC PkgConfig::ibverbs Threads::Threads)
