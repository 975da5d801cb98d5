#!/usr/bin/env bash
# In the guest: the longest time in milliseconds for which a stream delivers nothing when its first
# link fails, as lines like bench_traffic's.
#
#   failover_gap.sh ROUNDS BYTES FAULT...     a FAULT is loss, down or delete
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/vm/guest/lib.sh
source "$here/../vm/guest/lib.sh"
# shellcheck source=tests/fabric/streams.sh
source "$here/../fabric/streams.sh"

rounds=$1 bytes=$2
shift 2
# Only the program under test gets the plugin.
PRELOAD=$LD_PRELOAD
unset LD_PRELOAD

for ((round = 0; round < rounds; round++)); do
  for fault in "$@"; do
    LOGS=$(mktemp -d)
    two_links
    TEST_DEVICE=$NEAR TEST_PEER_DEVICE=$FAR start_traffic --length "$bytes"
    await_messages 500
    cut_first_link "$fault"
    wait_until 60 grep -q 'has moved' "$LOGS/traffic.log"
    await_messages 200
    finish_traffic
    wait
    gap=${summary##*longest gap }
    echo "gap,$bytes,$fault,${gap% ms}"
  done
done
echo "rounds,0,,$rounds"
