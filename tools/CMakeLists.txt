find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(verbshim_counter_reader STATIC counter_reader.cpp)

add_executable(verbshim_command check.cpp child.cpp features.cpp installation.cpp json.cpp loopback.cpp main.cpp
               run.cpp stats.cpp status.cpp text.cpp traffic.cpp)
set_target_properties(verbshim_command PROPERTIES
                      OUTPUT_NAME verbshim UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(verbshim_command PRIVATE verbshim_counter_reader verbshim_settings CLI11::CLI11
                      nlohmann_json::nlohmann_json PkgConfig::ibverbs PkgConfig::rdmacm
                      ${CMAKE_DL_LIBS})
# These two are nearly all library templates, slow to optimise and run once.
set_source_files_properties(json.cpp main.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-inline;-g1")

# The command finds its plugin from its own place, so that any prefix works and can be moved.
file(RELATIVE_PATH provider_from_bin ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_FULL_LIBDIR}/libibverbs)
target_compile_definitions(verbshim_command PRIVATE
                           VERBSHIM_VERSION="${PROJECT_VERSION}"
                           VERBSHIM_PLUGIN_FILE="$<TARGET_FILE_NAME:verbshim>"
                           VERBSHIM_PROVIDER_FROM_BIN="${provider_from_bin}")
add_dependencies(verbshim_command verbshim)
