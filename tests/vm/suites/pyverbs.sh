# shellcheck shell=bash
# rdma-core's Python suite: no test may change for the worse, and its XRC tests must now pass.

source "$SOURCE/tests/vm/suites/python.sh"

nothing_gets_worse() {
  python_suite stock '*' no_srq without_plugin
  python_suite plugin '*' no_srq
  # This one is a race that Soft-RoCE often loses, with or without the plugin.
  expect_nothing_worse stock plugin tests.test_cq.CQTest.test_resize_cq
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
