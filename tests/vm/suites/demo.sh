# shellcheck shell=bash
# What scripts/demo shows: the same three programs before and after the plugin is installed, and
# then one of them while its link is cut.

source "$SOURCE/tests/vm/suites/common.sh"
source "$SOURCE/tests/vm/suites/cut_link.sh"

srq_program=(ibv_srq_pingpong "${RXE0_PINGPONG[@]}")
xrc_program=(ibv_xsrq_pingpong "${RXE0_PINGPONG[@]}")
ud_program=(stdbuf -oL ibv_ud_pingpong -g 1 -s 1024 -n 200)

# shown COMMAND...: then repeats the telling lines of what the program or the client printed.
shown() {
  local line
  "$@"
  while read -r line; do note "| $line"; done \
    < <(grep -Ehs "Couldn't|^verbshim|iters in" "$LOGS"/{program,client}.log)
}

ud_hangs() {
  hangs_on_loss "${ud_program[@]}"
  note "packets lost: $(dropped_packets); both ends wait for ever"
}

ud_finishes() {
  VERBSHIM_RD=require VERBSHIM_LOG=info shown lossy_pair 5% "${ud_program[@]}"
  expect_emulation "$EMULATED_RD"
  note "packets lost: $(dropped_packets); every message arrived"
}

cat <<TEXT
The device has no XRC, its SRQ is taken away, and the link for datagrams loses 5% each way.

Without verbshim:
TEXT
check "ibv_srq_pingpong fails" shown fails_with "Couldn't create SRQ" no_srq "${srq_program[@]}"
check "ibv_xsrq_pingpong fails" shown fails_with "Couldn't Open the XRC" no_srq "${xrc_program[@]}"
check "ibv_ud_pingpong hangs" ud_hangs

install_plugin
printf '\nWith verbshim, switched on by %s:\n' "$DRIVER_FILE"
check "ibv_srq_pingpong passes" shown srq_pair "$RXE0" "${srq_program[@]}"
check "ibv_xsrq_pingpong passes" shown no_srq xrc_pair "${xrc_program[@]}"
check "ibv_ud_pingpong passes, with VERBSHIM_RD=require" ud_finishes

printf '\nWith a second adapter as pool_standby, and the first link taken down in mid-run:\n'
VERBSHIM_RD=require check "ibv_ud_pingpong runs on" shown survives_cut down '' "${ud_program[@]}"
echo
