# shellcheck shell=bash
# UCX, libfabric and Open MPI on Soft-RoCE, whichever builds of them a suite uses.
# shellcheck disable=SC2034  # The suites use these.

export UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1
export FI_PROVIDER=verbs,ofi_rxm
# Soft-RoCE needs these with or without the plugin: UCX's UD hangs, and rxm's CQ is too large.
export UCX_UD_VERBS_ETH_DGID_CHECK=n
export FI_UNIVERSE_SIZE=4 FI_OFI_RXM_MSG_RX_SIZE=128 FI_OFI_RXM_MSG_TX_SIZE=128

readonly OVER_UCX=(--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any)
readonly OVER_RXM=(--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm')

# A suite may change these.
MPIRUN=(mpirun)
MPI_PROGRAM=("$BUILD/tests/vm/mpi_alltoall")
MPI_RANKS=4

mpi_job() {
  "${MPIRUN[@]}" --allow-run-as-root --oversubscribe --bind-to none -np "$MPI_RANKS" --tag-output \
    --mca mpi_yield_when_idle 1 --mca btl self "$@" \
    "${MPI_PROGRAM[@]}" "$(full_or_short 10 2)" &>"$LOGS/job.log"
  expect_log job "$MPI_RANKS ranks, [0-9]+ exchanges, 0 wrong words"
  refute_log job 'UCX +(WARN|ERROR)|verbshim: (warn|error)|libibverbs: Warning'
}

mpi_job_on_emulated_srq() {
  local rank
  VERBSHIM_LOG=info no_srq mpi_job "$@"
  for ((rank = 0; rank < MPI_RANKS; ++rank)); do
    expect_log job ",$rank\]<stderr>: ?${EMULATED_SRQ#^}"
  done
}
