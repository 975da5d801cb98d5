# shellcheck shell=bash
# This build against the release that has wire version 1, which scripts/test builds.

as_released() { without_plugin env LD_PRELOAD="$BUILD/release-wire-1/plugin.so" "$@"; }
as_current() { "$@"; }

# mixed_pair SERVER_KIND CLIENT_KIND PATTERN COMMAND...
mixed_pair() {
  local current=server released=client
  [[ $1 == current ]] || current=client released=server
  export VERBSHIM_LOG=info VERBSHIM_RD=require
  start_server "as_$1" "${@:4}"
  run_client "as_$2" "${@:4}" "$RXE0"
  wait_server
  expect_emulation "$3"
  expect_log "$current" "$CONNECTED.*wire version 1$"
  expect_log "$released" "$CONNECTED"
  refute_log "$released" 'wire version'
}

for order in "current released" "released current"; do
  read -ra ends <<<"$order"
  name=wire-1-${ends[0]}-server
  check "$name-rd" mixed_pair "${ends[@]}" "$EMULATED_RD" ibv_ud_pingpong "${RXE0_PINGPONG[@]}" -n 100
  check "$name-xrc-large" mixed_pair "${ends[@]}" "$EMULATED_XRC" \
    ibv_xsrq_pingpong "${RXE0_PINGPONG[@]}" -n 30 -s 20000
  check "$name-xrc-read" mixed_pair "${ends[@]}" "$EMULATED_XRC" \
    ib_read_bw "${RXE0_PERFTEST[@]}" -c XRC -n 100 -s 4096
done
