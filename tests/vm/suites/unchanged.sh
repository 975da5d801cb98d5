# shellcheck shell=bash
# With default settings, programs that need no emulation get no thread and no queue from the plugin.

readonly STRACE=(strace -ff --seccomp-bpf -qq -y -e 'trace=clone,clone3,mmap' -o)

traced_stock() { without_plugin "${STRACE[@]}" "$LOGS/stock" "$@"; }
traced_plugin() { "${STRACE[@]}" "$LOGS/plugin" "$@"; }

# Soft-RoCE maps every queue that it makes from the device's file.
footprint() {
  awk '/^clone3?\(/ {threads++} /^mmap\(.*infiniband\/uverbs/ {queues++}
       END {print threads + 0 " threads, " queues + 0 " queues"}' "$LOGS/$1".[0-9]*
}

# The first argument of these is the tracer.
plain_pair() { pair "$RXE0" "$@"; }
rping_pair() {
  start_server "$1" rping -s -a "$RXE0" -C 10 -V
  run_client "$1" rping -c -a "$RXE0" -C 10 -V
  wait_server
}

# same_footprint RUNNER ARGUMENTS...: both ends, over their whole lives, on a device without an SRQ.
same_footprint() {
  no_srq "$1" traced_stock "${@:2}"
  no_srq "$1" traced_plugin "${@:2}"
  grep -q libverbshim "$LOGS"/plugin.*
  must_fail grep -q libverbshim "$LOGS"/stock.*
  refute_log server 'verbshim|libibverbs'
  refute_log client 'verbshim|libibverbs'
  [[ $(footprint stock) != *' 0 queues' ]] || fail "the trace shows no queue at all"
  expect_equal "the footprint with the plugin" "$(footprint plugin)" "$(footprint stock)"
  note "$(footprint plugin), with and without the plugin"
}

check unchanged-rc-pingpong same_footprint plain_pair ibv_rc_pingpong "${RXE0_PINGPONG[@]}" -n 100 -e
check unchanged-ud-pingpong same_footprint plain_pair ibv_ud_pingpong "${RXE0_PINGPONG[@]}" -n 100
check unchanged-rping same_footprint rping_pair
check unchanged-write-bw same_footprint plain_pair ib_write_bw "${RXE0_PERFTEST[@]}" -s 4096 -n 100
