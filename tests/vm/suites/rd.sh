# shellcheck shell=bash
# UD programs with rd = require.

# Drops every UD packet between rxa and rxb but the connection manager's, which go to queue pair 1.
# The transport header starts at byte 28 of the IP packet; UD's opcodes are 0x60 to 0x7f.
block_plain_ud() {
  local link
  two_devices
  for link in va vb; do
    tc -batch - <<RULES
qdisc add dev $link clsact
filter add dev $link egress prio 1 protocol ip u32 match u32 1 0xffffff at 32 action pass
filter add dev $link egress prio 2 protocol ip u32 match u8 0x60 0xe0 at 28 action drop
RULES
  done
}

blocked_packets() {
  tc -statistics filter show dev vb egress | awk '/dropped/ {sum += $7} END {print sum + 0}'
}

packets_were_blocked() { (($(blocked_packets) > 0)); }

plain_ud_is_blocked() {
  start_server "$@" -d rxa
  "$@" -d rxb "$RXA" &>"$LOGS/client.log" &
  wait_until 60 packets_were_blocked
}

# rd_pair LOSS COMMAND...
rd_pair() {
  VERBSHIM_RD=require VERBSHIM_LOG=info lossy_pair "$@"
  expect_emulation "$EMULATED_RD"
  expect_log client "$CONNECTED"
  [[ $1 == 0% ]] || (($(dropped_packets) > 0)) || fail "no packet was lost"
}

udaddy_pair() {
  export VERBSHIM_RD=require VERBSHIM_LOG=info
  start_server udaddy -b "$RXE0"
  run_client udaddy -s "$RXE0"
  wait_server
  expect_emulation "$EMULATED_RD"
  expect_log client "$CONNECTED"
}

count=$(full_or_short 500 100)
ud_pingpong=(ibv_ud_pingpong -g 1 -s 1024)
ud_perftest=(-x 1 -F -c UD -s 1024)

VERBSHIM_RD=off check rd-off-hangs-on-loss hangs_on_loss stdbuf -oL "${ud_pingpong[@]}" -n 5000
check rd-udaddy udaddy_pair

# From here on only RC can carry a program's messages over the link.
block_plain_ud
check rd-off-cannot-cross-the-link plain_ud_is_blocked "${ud_pingpong[@]}"
for loss in $(full_or_short "0 5" 5); do
  check "rd-pingpong-loss-$loss" rd_pair "$loss%" "${ud_pingpong[@]}" -n "$count"
  check "rd-pingpong-events-loss-$loss" rd_pair "$loss%" "${ud_pingpong[@]}" -n "$count" -e
  check "rd-send-bw-loss-$loss" rd_pair "$loss%" ib_send_bw "${ud_perftest[@]}" -n 1000
  check "rd-send-lat-loss-$loss" rd_pair "$loss%" ib_send_lat "${ud_perftest[@]}" -n "$count"
done
