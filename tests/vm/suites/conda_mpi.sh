# shellcheck shell=bash
# Open MPI in the conda environment GUEST_CONDA_MPI, which has its own libibverbs, UCX and libfabric.
# verbshim is installed outside it.

source "$SOURCE/tests/vm/suites/mpi.sh"

export FI_OFI_RXM_USE_SRX=1
export CONDA_PREFIX=$GUEST_CONDA_MPI PATH=$GUEST_CONDA_MPI/bin:$PATH
MPI_PROGRAM=("$BUILD/tests/vm/mpi_alltoall_conda")
MPI_RANKS=$(full_or_short 4 2)

# status_of PROGRAM EXIT_STATUS
status_of() {
  local status=0
  no_srq verbshim status -d rxe0 -- "$1" &>"$LOGS/status.log" || status=$?
  expect_equal "the exit status" "$status" "$2"
  expect_log status "^libibverbs +$CONDA_PREFIX/lib/"
}

would_not_load() {
  status_of "$1" 1
  expect_log status '^plugin +would not load'
  expect_log status '^  srq +off'
  expect_log status "verbshim enable $CONDA_PREFIX$"
}

enable_and_ask() {
  verbshim enable
  status_of "${MPI_PROGRAM[0]}" 0
  expect_log status "^plugin +would load: $CONDA_PREFIX/"
  expect_log status '^  srq +emulated'
}

disable_and_ask() {
  verbshim disable
  would_not_load mpirun
}

run_around_mpirun() {
  MPIRUN=(verbshim run -- mpirun)
  mpi_job_on_emulated_srq "$@"
}

run_inside_mpirun() {
  MPI_PROGRAM=(verbshim run -- "${MPI_PROGRAM[@]}")
  mpi_job_on_emulated_srq "$@"
}

check conda-status-before would_not_load "${MPI_PROGRAM[0]}"
check conda-run-over-ucx run_around_mpirun "${OVER_UCX[@]}"
check conda-run-over-rxm run_around_mpirun "${OVER_RXM[@]}"
[[ -z ${GUEST_FULL:-} ]] || check conda-run-in-each-rank run_inside_mpirun "${OVER_UCX[@]}"
check conda-enable enable_and_ask
check conda-enabled-over-ucx mpi_job_on_emulated_srq "${OVER_UCX[@]}"
check conda-enabled-over-rxm mpi_job_on_emulated_srq "${OVER_RXM[@]}"
check conda-disable disable_and_ask
