# shellcheck shell=bash
# The same build of the plugin under the releases of rdma-core in GUEST_RDMA_CORES.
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

check_release() {
  local prefix=$1 name=${1##*/} plugins
  local PATH=$prefix/bin:$PATH DRIVER_FOLDER=$prefix/etc/libibverbs.d
  mapfile -t plugins < <(find /usr/lib/*/libibverbs -name 'libverbshim-*')
  ln -s "${plugins[@]}" "$prefix/lib/libibverbs/"
  cp "$DRIVER_FILE" "$DRIVER_FOLDER/"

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
