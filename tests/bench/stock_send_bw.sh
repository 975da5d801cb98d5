#!/usr/bin/env bash
# In the guest: the message rate of stock `ib_send_bw --use-srq`, as lines like bench_traffic's.
#
#   stock_send_bw.sh ROUNDS BYTES QUEUE_PAIRS LINK...     a LINK is staged, or else the device's SRQ
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/vm/guest/lib.sh
source "$here/../vm/guest/lib.sh"

rounds=$1 bytes=$2 queue_pairs=$3
shift 3
LOGS=$(mktemp -d)
# Only the programs under test get the plugin.
program=(timeout 60 env "LD_PRELOAD=$LD_PRELOAD" VERBSHIM_LOG=info ib_send_bw -d "$TEST_DEVICE"
  -x "$TEST_GID_INDEX" -F --use-srq -s "$bytes" -q "$queue_pairs")
unset LD_PRELOAD

rate_of() {
  if [[ $1 == staged ]]; then
    VERBSHIM_SRQ=always pair "$RXE0" "${program[@]}"
    expect_log server 'emulating an SRQ'
  else
    pair "$RXE0" "${program[@]}"
    refute_log server 'emulating'
  fi
  awk -v bytes="$bytes" '$1 == bytes && $5 ~ /^[0-9.]+$/ && $5 > 0 {print $5 * 1e6}' \
    "$LOGS/client.log" >"$LOGS/rate"
}

for ((round = 0; round < rounds; round++)); do
  for link in $(shuf -e "$@"); do
    # Under emulation perftest now and then fails to time the CPU, and prints no usable figure.
    for _ in {1..10}; do
      rate_of "$link"
      [[ ! -s $LOGS/rate ]] || break
    done
    [[ -s $LOGS/rate ]] || fail "ib_send_bw gave no rate for $link"
    echo "rate,$bytes,$link,$(<"$LOGS/rate")"
  done
done
echo "rounds,0,,$rounds"
