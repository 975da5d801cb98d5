target_sources(verbshim_command PRIVATE enable.cpp run.cpp)
target_sources(verbshim_command_options PRIVATE options.cpp)
target_compile_definitions(verbshim_command PRIVATE
                           VERBSHIM_PRELOAD_FILE="$<TARGET_FILE_NAME:verbshim_preload>")
