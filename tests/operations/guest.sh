# shellcheck shell=bash
# Monitoring and daemons, on a real device. tests/admin/guest.sh loads this.

# daemon_tests FILTER [WRAPPER]
daemon_tests() {
  TEST_DEVICE=rxe0 "${@:2}" "$BUILD/tests/operations/daemon_tests" --gtest_filter="$1" \
    &>"$LOGS/tests.log"
  expect_log tests 'PASSED.* [1-9][0-9]* tests?\.'
}

has_metric() {
  verbshim stats --prometheus >"$LOGS/metrics.log"
  grep -Eq "^verbshim_$1\{pid=\"[0-9]+\",program=\"ibv_srq_pingpong\",device=\"rxe0\"\} $2$" \
    "$LOGS/metrics.log"
}

# stalled_pingpong [WRAPPER...]: the server waits for a hundred messages and gets fifty.
stalled_pingpong() {
  local pingpong=(no_srq "$@" ibv_srq_pingpong -d rxe0 -g 1 -q 2 -r 16 -s 1000 -e)
  start_server "${pingpong[@]}" -n 100
  "${pingpong[@]}" -n 50 "$RXE0" &>"$LOGS/client.log" &
  wait_until 60 has_metric messages_received_total '5[0-9]'
}

metrics_show_a_tight_budget() {
  VERBSHIM_SRQ_BUDGET=0 stalled_pingpong as_user
  has_metric members 2
  has_metric staged_depth 2
  has_metric rationed_members 2
  has_metric ran_dry_total '[1-9][0-9]*'
}

stats_show_the_first_release() {
  stalled_pingpong without_plugin env \
    LD_PRELOAD="$BUILD/tests/vm/libno_srq.so $BUILD/release-wire-1/plugin.so"
  refute_log metrics '^verbshim_(members|unreadable_processes [^0])'
  verbshim stats >"$LOGS/text.log"
  expect_log text 'ibv_srq_pingpong +rxe0 +5[0-9] .* - +-$'
  expect_log text 'older plugin'
  verbshim stats --json >"$LOGS/json.log"
  expect_log json '"resends":0,"path_moves":null'
}

check daemon-threads daemon_tests 'Placement.*' as_user
check daemon-log daemon_tests 'DaemonLog.*'
check metrics metrics_show_a_tight_budget
check metrics-first-release stats_show_the_first_release
