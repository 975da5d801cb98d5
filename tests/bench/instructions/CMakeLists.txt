# Instruction counts mean something only for optimised code that runs on this machine.
if(NOT CMAKE_BUILD_TYPE MATCHES "^Rel" OR VERBSHIM_SANITIZE OR CMAKE_CROSSCOMPILING)
  return()
endif()

add_executable(instruction_load load.cpp)
target_link_libraries(instruction_load PRIVATE verbshim_test_support)
add_dependencies(instruction_load verbshim verbshim_sim)
file(GENERATE OUTPUT paths.json CONTENT [[{
  "load": "$<TARGET_FILE:instruction_load>",
  "plugin": "$<TARGET_FILE:verbshim>",
  "device": "$<TARGET_FILE:verbshim_sim>"
}
]])

# The recorded figures are those of GCC on x86-64.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_test(NAME bench.instructions
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/count.py --no-make --build ${PROJECT_BINARY_DIR})
  set_tests_properties(bench.instructions PROPERTIES LABELS valgrind TIMEOUT 600)
endif()
