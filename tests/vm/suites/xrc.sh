# shellcheck shell=bash
# XRC programs on Soft-RoCE, which has no XRC, with and without its SRQ.

readonly XSRQ_PINGPONG=(ibv_xsrq_pingpong "${RXE0_PINGPONG[@]}" -n "$(full_or_short 1000 100)")

three_clients() {
  local number clients=()
  export VERBSHIM_LOG=info
  start_server "${XSRQ_PINGPONG[@]}" -c 3
  for number in 1 2 3; do
    "${XSRQ_PINGPONG[@]}" "$RXE0" &>"$LOGS/client$number.log" &
    clients[number]=$!
  done
  for number in 1 2 3; do
    wait "${clients[number]}"
    expect_log "client$number" "$EMULATED_XRC"
  done
  wait_server
  expect_log server "$EMULATED_XRC"
}

# xrc_checks PREFIX [WRAPPER]
xrc_checks() {
  local perftest=("${RXE0_PERFTEST[@]}" -c XRC -n "$(full_or_short 1000 200)")
  check "$1-pingpong" "${@:2}" xrc_pair "${XSRQ_PINGPONG[@]}"
  check "$1-pingpong-three-clients" "${@:2}" three_clients
  check "$1-pingpong-events" "${@:2}" xrc_pair "${XSRQ_PINGPONG[@]}" -e
  check "$1-send-bw" "${@:2}" xrc_pair ib_send_bw "${perftest[@]}" -s "$(full_or_short 65536 16384)"
  check "$1-send-lat" "${@:2}" xrc_pair ib_send_lat "${perftest[@]}"
  check "$1-write-bw" "${@:2}" xrc_pair ib_write_bw "${perftest[@]}" -s "$(full_or_short 65536 4096)"
  check "$1-read-bw" "${@:2}" xrc_pair ib_read_bw "${perftest[@]}" -s "$(full_or_short 65536 4096)"
  check "$1-atomic-bw" "${@:2}" xrc_pair ib_atomic_bw "${perftest[@]}"
}

check xrc-fails-without-driver-file fails_with "Couldn't Open the XRC Domain" \
  without_plugin "${XSRQ_PINGPONG[@]}"
xrc_checks xrc-no-srq no_srq
if [[ -n ${GUEST_FULL:-} ]]; then
  xrc_checks xrc
else
  check xrc-pingpong xrc_pair "${XSRQ_PINGPONG[@]}"
fi
