#!/usr/bin/env bash
# In the guest: the message rate of stock `ib_send_bw`, as lines like bench_traffic's.
#
#   stock_send_bw.sh ROUNDS BYTES QUEUE_PAIRS LINK...     a LINK is native, staged, rc or rd
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/vm/guest/lib.sh
source "$here/../vm/guest/lib.sh"

rounds=$1 bytes=$2 queue_pairs=$3
shift 3
LOGS=$(mktemp -d)
# Only the programs under test get the plugin.
program=(timeout 60 env "LD_PRELOAD=$LD_PRELOAD" VERBSHIM_LOG=info ib_send_bw -d "$TEST_DEVICE"
  -x "$TEST_GID_INDEX" -F -s "$bytes" -q "$queue_pairs")
unset LD_PRELOAD

rate_of() {
  case ${1%/*} in
    staged)
      VERBSHIM_SRQ=always pair "$RXE0" "${program[@]}" --use-srq
      expect_log server 'emulating an SRQ'
      ;;
    rd)
      VERBSHIM_RD=require pair "$RXE0" "${program[@]}" -c UD -n 5000
      expect_log server 'reliable datagrams'
      ;;
    native) pair "$RXE0" "${program[@]}" --use-srq ;;
    rc) pair "$RXE0" "${program[@]}" -n 5000 ;;
  esac
  [[ $1 == staged || $1 == rd ]] || refute_log server 'emulating|reliable datagrams'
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
