# shellcheck shell=bash
# The SRQ tests on Soft-RoCE and Soft-iWARP.

export TEST_DEVICE=rxe0 TEST_ADDRESS=$RXE0 TIME_LIMIT=300

# srq_tests FILTER [WRAPPER]
srq_tests() {
  "${@:2}" "$BUILD/tests/verbs/srq_tests" --gtest_brief=1 --gtest_filter="$1" >"$LOGS/tests.log"
  expect_log tests 'PASSED.* [1-9][0-9]* tests?\.'
  grep -E 'PASSED|pinned at most|longest gap' "$LOGS/tests.log" | while read -r line; do
    note "$line"
  done
}

on_iwarp() {
  iwarp_device
  TEST_DEVICE=siw0 TEST_ADDRESS=$SIW0 "$@"
}

natively() { VERBSHIM_SRQ=off "$@"; }
with_senders() { TEST_SENDERS=$1 "${@:2}"; }

differential() {
  "$BUILD/tests/verbs/srq_differential" 1 "$(full_or_short 40 4)" 2500 | tee "$LOGS/steps.log"
  note "$(tail -n 1 "$LOGS/steps.log")"
}

# The long form is for an idle machine.
[[ -z ${GUEST_FULL:-} ]] || export TEST_MAX_GAP_MS=100

# The same expectations must hold for Soft-RoCE's own SRQ, or they prove nothing about hardware.
check srq-native natively srq_tests 'Srq*:Kernel*:Connected*'
check srq-emulated no_srq srq_tests '-Iwarp*:Pinned*:Simulated*:Untuned*'
check srq-untuned-native natively srq_tests 'Untuned*'
check srq-untuned no_srq srq_tests 'Untuned*'
check srq-senders-cm-native natively with_senders cm srq_tests 'Srq*'
check srq-senders-cm no_srq with_senders cm srq_tests 'Srq*'
check srq-senders-finite-native natively with_senders finite srq_tests 'Srq*'
check srq-senders-finite no_srq with_senders finite srq_tests 'Srq*'
# Senders with no retry of either kind need full depth, and for several that is more than 8 MiB.
check srq-without-root no_srq srq_tests \
  'Srq*:Connected*:Untuned.Sixteen*:Untuned.*RdmaCm*-Connected.BurstAsDeep*' as_user
check srq-pinned-memory no_srq srq_tests 'Pinned*'
check srq-iwarp on_iwarp no_srq srq_tests 'Connected*:Iwarp*'
TIME_LIMIT=$(full_or_short 900 300) check srq-differential differential
