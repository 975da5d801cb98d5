target_sources(verbshim_command PRIVATE ../linkage.cpp process.cpp settings_file.cpp status.cpp text.cpp)
target_sources(verbshim_command_options PRIVATE options.cpp)
target_sources(verbshim_command_json PRIVATE json.cpp)
