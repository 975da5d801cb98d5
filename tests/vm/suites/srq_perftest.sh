# shellcheck shell=bash
# perftest with --use-srq on devices without an SRQ.

# A client that only sends makes no SRQ.
perftest_pair() {
  LD_PRELOAD=$BUILD/tests/vm/liborderly_connect.so LISTENER_MARK=$LOGS/listening \
    VERBSHIM_LOG=info no_srq pair "$@"
  expect_log server "$EMULATED_SRQ"
  expect_no_complaint
}

on_roce() { perftest_pair "$RXE0" "$1" "${RXE0_PERFTEST[@]}" --use-srq "${@:2}"; }

on_iwarp() {
  iwarp_device
  perftest_pair "$SIW0" ib_send_bw -d siw0 -F --use-srq -R -s 4096 -n 500 "$@"
}

stream=(-s 4096 -n 1000)
check srq-send-bw on_roce ib_send_bw "${stream[@]}"
check srq-send-bw-rdma-cm on_roce ib_send_bw "${stream[@]}" -R
# Multiples of 100: perftest 4.5 counts each completion as 100 sends, also a queue pair's last one.
# With a remainder it stops polling early, and a queue pair that lags never sends the rest.
check srq-send-bw-4-queue-pairs on_roce ib_send_bw -s 4096 -n "$(full_or_short 1000 300)" -q 4
check srq-send-bw-8-queue-pairs on_roce ib_send_bw -s 4096 -n "$(full_or_short 1000 200)" -q 8
check srq-send-bw-events on_roce ib_send_bw "${stream[@]}" -e
check srq-send-bw-both-ways on_roce ib_send_bw "${stream[@]}" -b
check srq-send-bw-all-sizes on_roce ib_send_bw -a -n 5
check srq-send-bw-ud on_roce ib_send_bw -c UD -s 1024 -n 500
check srq-send-lat on_roce ib_send_lat -s 64 -n "$(full_or_short 500 100)"
check srq-send-lat-rdma-cm on_roce ib_send_lat -s 64 -n "$(full_or_short 500 100)" -R
check srq-send-bw-iwarp on_iwarp
check srq-send-bw-iwarp-events on_iwarp -e
