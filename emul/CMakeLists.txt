add_library(verbshim_log STATIC log.cpp)
