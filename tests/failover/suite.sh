# shellcheck shell=bash
# Checked streams and stock programs on two links, the first of which fails in three ways.

source "$SOURCE/tests/fabric/streams.sh"
source "$SOURCE/tests/vm/suites/cut_link.sh"

logged_twice() { (($(grep -c "$1" "$LOGS/traffic.log" || true) >= 2)); }

# stream_survives FAULT BYTES
stream_survives() {
  two_links
  TEST_DEVICE=$NEAR TEST_PEER_DEVICE=$FAR start_traffic --length "$2" --messages 20
  await_messages 100
  cut_first_link "$1"
  wait_until 60 logged_twice "$MOVED"
  await_messages 200
  [[ -z ${AFTER_THE_MOVE:-} ]] || "$AFTER_THE_MOVE"
  finish_traffic
  wait
  has_received "$FAR_STANDBY" 50 || fail "the standby has carried nothing"
}

show_and_return() {
  verbshim stats --json >"$LOGS/stats.log"
  expect_log stats "\"path_moves\": *[1-9]"
  expect_log stats "\"$NEAR_STANDBY\""
  impair_first_link loss 0%
  wait_until 60 logged_twice 'has moved back to its first path'
  await_messages 200
}

xrc_survives() {
  export FI_PROVIDER=verbs,ofi_rxm FI_OFI_RXM_USE_SRX=1 FI_VERBS_PREFER_XRC=1 VERBSHIM_LOG=info
  # Soft-RoCE needs these with or without the plugin, or rxm's CQ is too large.
  export FI_UNIVERSE_SIZE=4 FI_OFI_RXM_MSG_RX_SIZE=128 FI_OFI_RXM_MSG_TX_SIZE=128
  survives_cut "$1" -xrc fi_pingpong -p 'verbs;ofi_rxm' -e rdm -c -I 300 -S 4096
  expect_both 'emulating XRC'
}

sleeper_survives() { VERBSHIM_RD=require survives_cut "$1" '' ibv_ud_pingpong -g 1 -n 300 -e; }

AFTER_THE_MOVE=show_and_return check loss-64-and-back stream_survives loss 64
for fault in loss down delete; do
  [[ $fault == loss ]] || check "$fault-64" stream_survives "$fault" 64
  check "$fault-100k" stream_survives "$fault" 100000
  check "$fault-xrc" xrc_survives "$fault"
  check "$fault-events" sleeper_survives "$fault"
done
