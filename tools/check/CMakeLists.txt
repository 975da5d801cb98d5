target_sources(verbshim_command PRIVATE between_hosts.cpp loopback.cpp text.cpp)
target_sources(verbshim_command_options PRIVATE options.cpp)
target_sources(verbshim_command_json PRIVATE json.cpp)
