target_sources(verbshim_command PRIVATE run.cpp)
target_sources(verbshim_command_options PRIVATE options.cpp)
