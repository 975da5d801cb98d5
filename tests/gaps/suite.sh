# shellcheck shell=bash
# The verbs that adapters lack, each taken away from Soft-RoCE in turn.

source "$SOURCE/tests/vm/suites/common.sh"
source "$SOURCE/tests/vm/suites/python.sh"

export TEST_DEVICE=rxe0 TEST_ADDRESS=$RXE0 VERBSHIM_LOG=info
readonly ALL='cq_ex qp_ex cq_resize inline_data query_qp'

# without 'VERB...' COMMAND...
without() {
  WITHOUT_VERBS=" $1 " LD_PRELOAD="$BUILD/tests/gaps/libwithout_verbs.so ${LD_PRELOAD:-}" "${@:2}"
}

# gap_tests FILTER [WRAPPER]
gap_tests() {
  "${@:2}" "$BUILD/tests/gaps/gap_tests" --gtest_brief=1 --gtest_filter="$1" &>"$LOGS/tests.log"
  expect_log tests 'PASSED.* [1-9][0-9]* tests?\.'
  refute_log tests "$COMPLAINT"
}

# The same expectations must hold for Soft-RoCE's own verbs, or they prove nothing about hardware.
# Its provider lets go of the CQ's lock at the ibv_next_poll that finds nothing, so threads lose
# completions there.
natively() {
  TEST_NATIVE_VERBS=1 gap_tests '*-GapCqEx.ThreadsThatShare*'
  refute_log tests emulating
}

# filled VERB SETTING FILTER EVIDENCE
filled() {
  export "VERBSHIM_${2^^}=off"
  must_fail without "$1" "$BUILD/tests/gaps/gap_tests" --gtest_filter="$3" &>"$LOGS/off.log"
  without "$1" verbshim status -d rxe0 >"$LOGS/status.log"
  expect_log status "^  $2 +off"
  unset "VERBSHIM_${2^^}"

  without "$1" gap_tests "$3" as_user
  expect_log tests "emulating $4"
  without "$1" verbshim status -d rxe0 >"$LOGS/status.log"
  expect_log status "^  $2 +emulated"
}

on_iwarp() {
  iwarp_device
  TEST_DEVICE=siw0 TEST_ADDRESS=$SIW0 gap_tests 'GapQpEx*:GapInline.Needs*:GapQuery.Gives*'
  expect_log tests 'emulating ibv_qp_ex'
}

# perftest_builds_work PROGRAM ARGUMENTS...
perftest_builds_work() {
  without "part_id $ALL" pair "$RXE0" "$@" "${RXE0_PERFTEST[@]}"
  expect_log client 'ibv_wr\* API *: ON'
  expect_emulation 'emulating ibv_qp_ex'
}

# What passes on Soft-RoCE's own verbs must pass on the emulated ones.
python_tests_pass() {
  local tests='*test_cqex* *test_qpex* *test_cq.* *query*_qp* *test_relaxed* *test_addr*'
  python_suite native "$tests" without_plugin
  python_suite emulated "$tests" without "$ALL"
  for verb in ibv_create_cq_ex ibv_qp_ex ibv_resize_cq ibv_query_qp; do
    expect_log emulated "emulating $verb"
  done
  # ibv_post_send has no atomic write to build on.
  expect_nothing_worse native emulated tests.test_qpex.QpExTestCase.test_qp_ex_rc_atomic_write
  grep -q 'test_resize_cq passed' "$LOGS/emulated"
}

check gaps-native natively
check gaps-srq-without-sges filled srq_sges srq 'GapSrq*' 'an SRQ'
check gaps-srq-refused filled srq_creation srq 'GapSrq*' 'an SRQ'
check gaps-cq-ex filled cq_ex cq_ex 'GapCqEx*' ibv_create_cq_ex
check gaps-qp-ex filled qp_ex qp_ex 'GapQpEx*' ibv_qp_ex
check gaps-cq-resize filled cq_resize cq_resize 'GapCqResize*' ibv_resize_cq
check gaps-inline-data filled inline_data inline_data 'GapInline*' 'inline data'
check gaps-query-qp filled query_qp query_qp 'GapQuery*' ibv_query_qp
check gaps-inline-data-of-builders without inline_data gap_tests 'GapQpEx*'
check gaps-all-at-once no_srq without "$ALL" gap_tests '*'
check gaps-iwarp on_iwarp
check gaps-send-bw perftest_builds_work ib_send_bw -s 4096 -n 500
check gaps-send-bw-ud perftest_builds_work ib_send_bw -c UD -s 64 -I 64 -n 500
check gaps-write-bw-lists perftest_builds_work ib_write_bw -s 64 -I 64 -l 8 -n 800
check gaps-read-lat perftest_builds_work ib_read_lat -s 64 -n 100
check gaps-atomic-bw perftest_builds_work ib_atomic_bw -n 200
TIME_LIMIT=600 check gaps-python python_tests_pass
