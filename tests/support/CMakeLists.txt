add_library(verbshim_test_support STATIC device.cpp payload.cpp queue_pair.cpp wait.cpp)
target_link_libraries(verbshim_test_support PUBLIC PkgConfig::ibverbs Threads::Threads)
