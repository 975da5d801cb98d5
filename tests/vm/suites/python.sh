# shellcheck shell=bash
# Runs rdma-core's Python suite.

# The short form leaves out the files for other vendors' devices, in which every test is skipped.
unpack_python_suite() {
  [[ ! -d /run/pyverbs/tests ]] || return 0
  mkdir /run/pyverbs
  cp -r /usr/share/doc/rdma-core/tests /run/pyverbs/
  [[ -n ${GUEST_FULL:-} ]] || rm /run/pyverbs/tests/test_{mlx5,efa,cuda}*
  gunzip /run/pyverbs/tests/*.gz
}

# python_suite NAME 'PATTERN...' [WRAPPER...]: outcomes go to $LOGS/NAME, and a copy to $OUT.
python_suite() {
  local patterns
  read -ra patterns <<<"$2"
  unpack_python_suite
  VERBSHIM_LOG=info "${@:3}" /usr/bin/python3 "$SOURCE/tests/vm/pyverbs_outcomes.py" \
    /run/pyverbs/tests "$LOGS/$1" "${patterns[@]}" &>"$LOGS/$1.log"
  cp "$LOGS/$1" "$OUT/pyverbs-$1.txt"
  note "$1: $(awk '{count[$2]++} END {for (outcome in count) printf "%d %s  ", count[outcome], outcome}' "$LOGS/$1")"
}

# expect_nothing_worse BEFORE AFTER [TEST...]: no test fails, and none that passed is skipped, but
# for the expected failures that are named.
expect_nothing_worse() {
  grep -q ' passed$' "$LOGS/$1"
  expect_equal "the list of tests" "$(cut -d' ' -f1 "$LOGS/$2")" "$(cut -d' ' -f1 "$LOGS/$1")"
  local name
  for name in "${@:3}"; do grep -q "^$name " "$LOGS/$2" || fail "there is no test $name"; done
  awk -v expected=" ${*:3} " 'NR == FNR {before[$1] = $2; next}
       index(expected, " " $1 " ") {next}
       $2 == "failed" || ($2 == "skipped" && before[$1] == "passed") {print before[$1] " before: " $0}' \
    "$LOGS/$1" "$LOGS/$2" >"$LOGS/worse.log"
  refute_log worse .
}
