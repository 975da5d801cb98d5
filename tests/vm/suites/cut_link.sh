# shellcheck shell=bash
# Stock programs whose link is cut while they run.

readonly MOVED='^verbshim: warning: .*has moved to a standby path'

# survives_cut FAULT SUFFIX COMMAND...: COMMAND is a server and a client that take `-d DEVICE`, here
# with the suffix. A slow first link keeps them from finishing before the cut.
survives_cut() {
  two_links
  impair_first_link delay 20ms
  start_server "${@:3}" -d "$FAR$2"
  { wait_until 60 has_received "$FAR" 30 && cut_first_link "$1" && wait; } &
  run_client "${@:3}" -d "$NEAR$2" "$RXE0"
  wait_server
  wait
  expect_both "$MOVED"
  has_received "$FAR_STANDBY" 100 || fail "the standby has carried nothing"
}
