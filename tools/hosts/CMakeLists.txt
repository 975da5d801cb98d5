target_sources(verbshim_command PRIVATE control.cpp diagnosis.cpp host.cpp meeting.cpp session.cpp
               text.cpp)
target_sources(verbshim_command_options PRIVATE options.cpp)
target_sources(verbshim_command_json PRIVATE json.cpp messages.cpp)
