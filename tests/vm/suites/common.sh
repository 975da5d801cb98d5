# shellcheck shell=bash
# Runs a stock program on an emulated feature, and fails unless the plugin says that it was used.
# shellcheck disable=SC2034  # The suites use these.

readonly EMULATED_SRQ='^verbshim: info: .*emulating an SRQ'
readonly EMULATED_RD='^verbshim: info: .*reliable datagrams on queue pair'
readonly EMULATED_XRC='^verbshim: info: .*emulating XRC'
readonly CONNECTED='^verbshim: info: .*connected to'
readonly COMPLAINT='^(verbshim: (warn|error)|libibverbs: Warning)'
readonly RXE0_PINGPONG=(-d rxe0 -g 1)
readonly RXE0_PERFTEST=(-d rxe0 -x 1 -F)

expect_no_complaint() {
  refute_log server "$COMPLAINT"
  refute_log client "$COMPLAINT"
}

# expect_emulation PATTERN: both ends logged it.
expect_emulation() {
  expect_both "$1"
  expect_no_complaint
}

# srq_pair ADDRESS COMMAND...
srq_pair() {
  VERBSHIM_LOG=info no_srq pair "$@"
  expect_emulation "$EMULATED_SRQ"
}

# xrc_pair COMMAND...
xrc_pair() {
  VERBSHIM_LOG=info pair "$RXE0" "$@"
  expect_emulation "$EMULATED_XRC"
  expect_log client "$CONNECTED"
}

# fails_with PATTERN COMMAND...
fails_with() {
  must_fail "${@:2}" &>"$LOGS/program.log"
  expect_log program "$1"
}

link_has_stalled() {
  local counter=/sys/class/infiniband/rxa/ports/1/hw_counters/rcvd_pkts before
  before=$(<"$counter")
  sleep 2
  (($(<"$counter") == before && $(dropped_packets) > 0))
}

# hangs_on_loss COMMAND...: after a lost packet both ends live on and nothing moves.
hangs_on_loss() {
  impair_link loss 5%
  start_server "$@" -d rxa
  "$@" -d rxb "$RXA" &>"$LOGS/client.log" &
  local client=$!
  wait_until 60 grep -q 'remote address' "$LOGS/client.log"
  wait_until 60 link_has_stalled
  kill -0 "$SERVER"
  kill -0 "$client"
}
