find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(verbshim_counter_reader STATIC counter_reader.cpp)

# The command is three units, to which each folder adds its sources. Those that include CLI11 or
# nlohmann_json are nearly all library templates, slow to optimise and run once.
add_executable(verbshim_command child.cpp features.cpp installation.cpp machine.cpp outcome.cpp
               output/text.cpp standby.cpp)
add_library(verbshim_command_options OBJECT command_line.cpp main.cpp)
add_library(verbshim_command_json OBJECT output/json.cpp)
foreach(unit verbshim_command_options verbshim_command_json)
  target_compile_options(${unit} PRIVATE -O1 -fno-inline -g1)
  target_link_libraries(verbshim_command PRIVATE ${unit})
endforeach()
foreach(unit verbshim_command verbshim_command_options verbshim_command_json)
  set_target_properties(${unit} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${unit} PRIVATE VERBSHIM_VERSION="${PROJECT_VERSION}")
endforeach()
set_target_properties(verbshim_command PROPERTIES OUTPUT_NAME verbshim)
target_link_libraries(verbshim_command_options PRIVATE verbshim_settings CLI11::CLI11
                      PkgConfig::ibverbs)
target_link_libraries(verbshim_command_json PRIVATE nlohmann_json::nlohmann_json PkgConfig::ibverbs)
target_link_libraries(verbshim_command PRIVATE verbshim_counter_reader verbshim_settings
                      PkgConfig::ibverbs PkgConfig::rdmacm ${CMAKE_DL_LIBS})

# The command finds its plugin from its own place, so that any prefix works and can be moved.
file(RELATIVE_PATH provider_from_bin ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_FULL_LIBDIR}/libibverbs)
target_compile_definitions(verbshim_command PRIVATE
                           VERBSHIM_PLUGIN_FILE="$<TARGET_FILE_NAME:verbshim>"
                           VERBSHIM_PROVIDER_FROM_BIN="${provider_from_bin}")
add_dependencies(verbshim_command verbshim)

add_subdirectory(bench)
add_subdirectory(check)
add_subdirectory(hosts)
add_subdirectory(run)
add_subdirectory(stats)
add_subdirectory(status)
add_subdirectory(verbs)
