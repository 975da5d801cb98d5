# shellcheck shell=bash
# ibv_srq_pingpong on a device without an SRQ, with whichever rdma-core is first on PATH.

readonly SRQ_PINGPONG=(ibv_srq_pingpong "${RXE0_PINGPONG[@]}" -n "$(full_or_short 1000 300)")

# The server makes all its objects before it listens.
kernel_holds_no_srq() {
  VERBSHIM_LOG=info no_srq start_server "${SRQ_PINGPONG[@]}"
  expect_equal "the kernel's count of SRQs" "$(kernel_count srq)" 0
  expect_equal "the kernel's count of queue pairs" "$(kernel_count qp type RC)" 16
  run_client without_plugin "${SRQ_PINGPONG[@]}" "$RXE0"
  wait_server
  expect_log server "$EMULATED_SRQ"
  refute_log client verbshim
}

native_server() {
  start_server without_plugin "${SRQ_PINGPONG[@]}"
  expect_equal "the kernel's count of SRQs" "$(kernel_count srq)" 1
  VERBSHIM_LOG=info no_srq run_client "${SRQ_PINGPONG[@]}" "$RXE0"
  wait_server
  expect_log client "$EMULATED_SRQ"
}

# loaded_in_order FIRST SECOND: the order of files in a folder is not ours to choose, but that of
# the lines in one file is. libibverbs loads the last line first.
loaded_in_order() {
  mkdir "$LOGS/drivers"
  printf 'driver %s\n' "$2" "$1" >"$LOGS/drivers/both.driver"
  srq_pair "$RXE0" with_drivers "$LOGS/drivers" env LD_DEBUG=files "${SRQ_PINGPONG[@]}"
  expect_equal "the order of loading" \
    "$(sed -n 's|.*calling init: .*/lib\(.*\)-rdmav.*|\1|p' "$LOGS/server.log" | xargs)" "$*"
}

srq_loading_checks() {
  check "$1-fails-without-driver-file" \
    fails_with "Couldn't create SRQ" no_srq without_plugin "${SRQ_PINGPONG[@]}"
  check "$1-vendor-loaded-first" loaded_in_order rxe verbshim
  check "$1-vendor-loaded-last" loaded_in_order verbshim rxe
}

srq_pingpong_checks() {
  srq_loading_checks "$1"
  check "$1-1-queue-pair" srq_pair "$RXE0" "${SRQ_PINGPONG[@]}" -q 1
  check "$1-16-queue-pairs" srq_pair "$RXE0" "${SRQ_PINGPONG[@]}" -q 16
  check "$1-200-queue-pairs" srq_pair "$RXE0" "${SRQ_PINGPONG[@]}" -q 200 -r 500
  check "$1-events" srq_pair "$RXE0" "${SRQ_PINGPONG[@]}" -e
  check "$1-native-client-and-no-kernel-srq" kernel_holds_no_srq
  check "$1-native-server" native_server
}
