# verbshim_guest_test(NAME script.sh [TIMEOUT seconds])
#
# A test named guest.NAME that boots the guest, installs this build there and runs the script's
# checks. Files that it writes under $OUT land in guest-output/NAME in the build folder.
function(verbshim_guest_test name script)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" TIMEOUT "")
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 900)
  endif()
  cmake_path(ABSOLUTE_PATH script)
  add_test(NAME guest.${name}
           COMMAND ${PROJECT_SOURCE_DIR}/tests/vm/run-suite ${PROJECT_BINARY_DIR} ${script})
  # The runner's own limit comes first, because it shows the guest's console.
  math(EXPR ctest_timeout "${arg_TIMEOUT} + 600")
  set_tests_properties(guest.${name} PROPERTIES
    LABELS guest
    RUN_SERIAL ON
    TIMEOUT ${ctest_timeout}
    ENVIRONMENT
      "RDMA_VM_TIMEOUT=${arg_TIMEOUT};RDMA_VM_OUT=${PROJECT_BINARY_DIR}/guest-output/${name}")
endfunction()
