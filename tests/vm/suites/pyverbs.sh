# shellcheck shell=bash
# rdma-core's Python suite: no test may change for the worse, and its XRC tests must now pass.

# The short form leaves out the files for other vendors' devices, in which every test is skipped.
unpack_python_suite() {
  [[ ! -d /run/pyverbs/tests ]] || return 0
  mkdir /run/pyverbs
  cp -r /usr/share/doc/rdma-core/tests /run/pyverbs/
  [[ -n ${GUEST_FULL:-} ]] || rm /run/pyverbs/tests/test_{mlx5,efa,cuda}*
  gunzip /run/pyverbs/tests/*.gz
}

# python_suite NAME PATTERN [WRAPPER...]: outcomes go to $LOGS/NAME, and a copy to $OUT.
python_suite() {
  unpack_python_suite
  VERBSHIM_LOG=info "${@:3}" /usr/bin/python3 "$SOURCE/tests/vm/pyverbs_outcomes.py" \
    /run/pyverbs/tests "$LOGS/$1" "$2" &>"$LOGS/$1.log"
  cp "$LOGS/$1" "$OUT/pyverbs-$1.txt"
  note "$1: $(awk '{count[$2]++} END {for (outcome in count) printf "%d %s  ", count[outcome], outcome}' "$LOGS/$1")"
}

# test_resize_cq is a race that Soft-RoCE usually loses, with or without the plugin.
nothing_gets_worse() {
  python_suite stock '*' no_srq without_plugin
  python_suite plugin '*' no_srq
  grep -q ' passed$' "$LOGS/stock"
  expect_log plugin "$EMULATED_XRC"
  expect_equal "the list of tests" "$(cut -d' ' -f1 "$LOGS/plugin")" "$(cut -d' ' -f1 "$LOGS/stock")"
  awk 'BEGIN {rank["failed"] = 0; rank["skipped"] = 1; rank["passed"] = 2}
       NR == FNR {before[$1] = $2; next}
       rank[$2] < rank[before[$1]] && $1 !~ /\.test_resize_cq$/ {print before[$1] " before: " $0}' \
    "$LOGS/stock" "$LOGS/plugin" >"$LOGS/worse.log"
  refute_log worse .
  expect_xrc_passed plugin
}

# expect_xrc_passed NAME: all but the one that needs on-demand paging, which Soft-RoCE lacks.
expect_xrc_passed() {
  expect_log "$1" "$EMULATED_XRC"
  expect_equal "what did not pass" "$(awk '$1 ~ /xrc/ && $2 != "passed" {print $1, $2}' "$LOGS/$1")" \
    "tests.test_odp.OdpTestCase.test_odp_xrc_traffic skipped"
}

xrc_beside_native_srq() {
  python_suite xrc '*xrc*'
  expect_xrc_passed xrc
}

TIME_LIMIT=900 check pyverbs-nothing-gets-worse nothing_gets_worse
[[ -z ${GUEST_FULL:-} ]] || TIME_LIMIT=900 check pyverbs-xrc xrc_beside_native_srq
