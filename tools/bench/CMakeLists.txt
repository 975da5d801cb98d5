target_sources(verbshim_command PRIVATE bench.cpp load.cpp text.cpp)
target_sources(verbshim_command_options PRIVATE options.cpp)
target_sources(verbshim_command_json PRIVATE json.cpp)
