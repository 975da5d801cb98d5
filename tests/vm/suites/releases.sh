# shellcheck shell=bash
# The same build of the plugin under the releases of rdma-core in GUEST_RDMA_CORES, under
# the libfabric in GUEST_LIBFABRIC, and under the Open MPI in GUEST_CONDA_MPI.
# In the short form, only the last gets every check.

source "$SOURCE/tests/vm/suites/common.sh"
source "$SOURCE/tests/vm/suites/srq_pingpong.sh"

uses_own_libibverbs() {
  ldd "$(command -v ibv_srq_pingpong)" >"$LOGS/libraries.log"
  expect_log libraries "libibverbs.so.1 => $1/"
}

rd_and_xrc() {
  VERBSHIM_RD=require VERBSHIM_LOG=info pair "$RXE0" ibv_ud_pingpong "${RXE0_PINGPONG[@]}" -n 100 -e
  expect_emulation "$EMULATED_RD"
  xrc_pair ibv_xsrq_pingpong "${RXE0_PINGPONG[@]}" -n 100
}

# This release cannot connect over XRC on any adapter. Its package has no fi_pingpong.
new_libfabric_asks_for_xrc() {
  local pingpong=(env "LD_LIBRARY_PATH=$GUEST_LIBFABRIC/lib" fi_pingpong -p 'verbs;ofi_rxm' -e rdm
    -c -I 100 -S 4096)
  verbshim enable "$GUEST_LIBFABRIC"
  export FI_PROVIDER=verbs,ofi_rxm FI_OFI_RXM_USE_SRX=1 FI_VERBS_PREFER_XRC=1
  export FI_UNIVERSE_SIZE=4 FI_OFI_RXM_MSG_RX_SIZE=128 FI_OFI_RXM_MSG_TX_SIZE=128
  VERBSHIM_LOG=info no_srq pair "$RXE0" "${pingpong[@]}"
  expect_both 'XRC is not offered'
  expect_both "$EMULATED_SRQ"

  export VERBSHIM_XRC=always FI_LOG_LEVEL=warn
  start_server "${pingpong[@]}" -d rxe0-xrc
  "${pingpong[@]}" -d rxe0-xrc "$RXE0" 2>&1 | grep -m 1 'XRC INI QP' >"$LOGS/forced.log" || true
  expect_log forced 'rdma_create_qp_ex failed 22'
}

check_release() {
  local prefix=$1 name=${1##*/}
  # shellcheck disable=SC2034  # with_drivers reads it.
  local PATH=$prefix/bin:$PATH DRIVER_FOLDER=$prefix/etc/libibverbs.d
  verbshim enable "$prefix" >/dev/null || fail "cannot enable the plugin in $prefix"

  check "$name-is-in-use" uses_own_libibverbs "$prefix"
  if [[ -n ${GUEST_FULL:-} || $prefix == "${prefixes[-1]}" ]]; then
    srq_pingpong_checks "$name"
  else
    srq_loading_checks "$name"
  fi
  check "$name-rd-and-xrc" rd_and_xrc
}

IFS=: read -ra prefixes <<<"$GUEST_RDMA_CORES"
for prefix in "${prefixes[@]}"; do check_release "$prefix"; done
check libfabric-2.6-asks-for-xrc new_libfabric_asks_for_xrc
source "$SOURCE/tests/vm/suites/conda_mpi.sh"
