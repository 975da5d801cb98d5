# shellcheck shell=bash
# UCX, Open MPI, libfabric and rdma-core's Python suite, as Debian ships them.

source "$SOURCE/tests/vm/suites/common.sh"
source "$SOURCE/tests/vm/suites/mpi.sh"

readonly RXM_PINGPONG=(fi_pingpong -p 'verbs;ofi_rxm' -e rdm -c -I 100 -S 4096)

ucx_perftest_over_rc() {
  export VERBSHIM_LOG=info
  no_srq start_server ucx_perftest
  no_srq run_client ucx_perftest "$RXE0" -s 4096 -n 1000 -w 10 "$@"
  wait_server
  expect_emulation "$EMULATED_SRQ"
  refute_log client 'UCX +(WARN|ERROR)'
}

# A program that shares a receive queue is offered XRC only if it asks for it.
libfabric_keeps_its_choice() {
  without_plugin fi_info -p 'verbs;ofi_rxm' | grep domain: >"$LOGS/stock.log"
  fi_info -p 'verbs;ofi_rxm' | grep domain: >"$LOGS/plugin.log"
  expect_equal "the domains" "$(cat "$LOGS/plugin.log")" "$(cat "$LOGS/stock.log")"
  FI_VERBS_PREFER_XRC=1 fi_info -p 'verbs;ofi_rxm' >"$LOGS/asked.log"
  expect_log asked rxe0-xrc
  pair "$RXE0" "${RXM_PINGPONG[@]}"
}

check ucx-fails-without-driver-file fails_with 'ibv_create_srq.* failed' \
  no_srq without_plugin ucx_perftest -l -t am_bw -x rc_verbs -d rxe0:1
check ucx-perftest-tag-bw ucx_perftest_over_rc -t tag_bw
check ucx-perftest-am-bw ucx_perftest_over_rc -t am_bw -x rc_verbs -d rxe0:1 -D bcopy
check mpi-over-ucx mpi_job_on_emulated_srq "${OVER_UCX[@]}"

export FI_OFI_RXM_USE_SRX=1
check mpi-over-rxm-with-xrc-on-offer mpi_job "${OVER_RXM[@]}"
check libfabric-with-xrc-on-offer libfabric_keeps_its_choice
check rxm-pingpong srq_pair "$RXE0" "${RXM_PINGPONG[@]}" -d rxe0
FI_VERBS_PREFER_XRC=1 check rxm-pingpong-over-xrc xrc_pair "${RXM_PINGPONG[@]}" -d rxe0-xrc
if [[ -n ${GUEST_FULL:-} ]]; then
  check mpi-over-rxm mpi_job_on_emulated_srq "${OVER_RXM[@]}"
  check mpi-over-ucx-with-xrc-on-offer mpi_job "${OVER_UCX[@]}"
fi

source "$SOURCE/tests/vm/suites/pyverbs.sh"
