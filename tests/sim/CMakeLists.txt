# The simulated device. It carries librdmacm's name, so that once it is linked or preloaded it is
# also the connection manager that the plugin finds.
add_library(verbshim_sim SHARED
  cm_protocol.cpp control.cpp cq.cpp event_pipe.cpp events.cpp links.cpp memory.cpp network.cpp
  posting.cpp provider.cpp qp.cpp queries.cpp rdmacm.cpp responder.cpp srq.cpp transport.cpp)
set_target_properties(verbshim_sim PROPERTIES
  OUTPUT_NAME rdmacm SOVERSION 1)
target_link_libraries(verbshim_sim PUBLIC PkgConfig::ibverbs Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
target_link_options(verbshim_sim PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/versions.map LINKER:-z,relro,-z,now)
# Like a vendor's provider, it casts between public structs that start alike.
target_compile_options(verbshim_sim PRIVATE -fno-strict-aliasing)

# Everything that the tests labelled "sim" need, for sanitizer builds.
add_custom_target(sim_tests)
add_dependencies(sim_tests verbshim_sim)
# The same for the quick tests labelled "cross", which run under qemu-user.
add_custom_target(cross_tests)
add_dependencies(cross_tests verbshim_sim)

# verbshim_sim_test(NAME COMMAND program [argument...] [ENVIRONMENT name=value...] [LABELS label...])
# A test with the label "sim" that runs with the simulated device and the plugin preloaded.
function(verbshim_sim_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "COMMAND;ENVIRONMENT;LABELS")
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  list(GET test_COMMAND 0 program)
  if(TARGET ${program})
    add_dependencies(sim_tests ${program} verbshim)
  endif()
  set(environment
    "LD_PRELOAD=$<TARGET_FILE:verbshim_sim>:$<TARGET_FILE:verbshim>"
    ASAN_OPTIONS=verify_asan_link_order=0 VERBSHIM_CONFIG=/dev/null ${test_ENVIRONMENT})
  set(labels sim ${test_LABELS})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${environment}" LABELS "${labels}" TIMEOUT 300)
endfunction()
