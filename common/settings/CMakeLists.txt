pkg_check_modules(inih REQUIRED IMPORTED_TARGET GLOBAL inih)

add_library(verbshim_settings STATIC catalog.cpp plugin_settings.cpp resolve.cpp
            restrictions.cpp settings_file.cpp values.cpp)
target_link_libraries(verbshim_settings PUBLIC verbshim_common
                      PRIVATE PkgConfig::inih)
set_target_properties(verbshim_settings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
