# shellcheck shell=bash
# Reliable datagrams and XRC on Soft-RoCE and Soft-iWARP, with every byte checked.

source "$SOURCE/tests/fabric/networks.sh"
source "$SOURCE/tests/fabric/streams.sh"

# gtest PROGRAM FILTER
gtest() {
  LD_PRELOAD=${PRELOAD:-} "$BUILD/tests/fabric/$1" --gtest_brief=1 \
    --gtest_filter="${GUEST_FILTER:-$2}" &>"$LOGS/gtest.log"
  expect_log gtest 'PASSED.* [1-9][0-9]* test'
  note "$(grep PASSED "$LOGS/gtest.log")"
}

addresses_are_settled() { [[ -z $(ip -6 address show tentative) ]]; }

link_local() {
  wait_until 30 addresses_are_settled
  TEST_GID_INDEX=0 "$@"
}

# Both addresses are this host's, so rules ahead of the local table send packets over the cable.
global_ipv6() {
  ip -6 -batch - <<COMMANDS
address replace 2001:db8::a/64 dev va nodad
address replace 2001:db8::b/64 dev vb nodad
neigh replace 2001:db8::b dev va lladdr 02:00:00:00:00:0b
neigh replace 2001:db8::a dev vb lladdr 02:00:00:00:00:0a
route add 2001:db8::b dev va table 6
route add 2001:db8::a dev vb table 6
rule add pref 1 iif va lookup local
rule add pref 1 iif vb lookup local
rule add pref 2 from 2001:db8::/64 lookup 6
rule add pref 3 lookup local
rule del pref 0
COMMANDS
  local device
  for device in rxa rxb; do
    wait_until 30 grep -q ^2001:0db8 "/sys/class/infiniband/$device/ports/1/gids/2"
  done
  TEST_GID_INDEX=2 "$@"
}

small_pool_with_loss() {
  impair_link loss 1%
  VERBSHIM_POOL_SIZE=6 "$@"
  (($(dropped_packets) > 0)) || fail "no packet was lost"
}

examples() {
  local example
  for example in large_message rdma_read rdma_write atomic; do
    VERBSHIM_RD=require "$BUILD/examples/rd_$example" rxe0 1
  done
}

# Every rank keeps sending to the victim until that fails, and accepts no other failure.
one_is_killed() {
  VERBSHIM_POOL_SIZE=4 "$BUILD/tests/fabric/rd_traffic" --ranks "$(full_or_short 32 8)" --victim 3 \
    --messages 8 --longest 12000 &>"$LOGS/traffic.log"
  note "$(tail -n 1 "$LOGS/traffic.log")"
  expect_log traffic 'checked, [1-9][0-9]* sends failed'
}

TIME_LIMIT=400 check all-to-all on_cable all_to_all 32 4 --messages 4
TIME_LIMIT=400 check one-is-killed on_cable one_is_killed

check examples examples
check rd-behaviour on_cable gtest fabric_tests 'Rd*-RdReusedNumber.*:RdUnderFire.*:*Multicast*'
check rd-processes on_cable gtest fabric_process_tests 'RdProcesses.*'
check rd-link-local on_cable link_local gtest fabric_tests \
  'RdDatagram.*MixedSizes*:*FromTheGrh:*ReachAnyPeer:*Multicast*'
check rd-global-ipv6 on_cable global_ipv6 gtest fabric_tests \
  'RdDatagram.*MixedSizes*:*FromTheGrh:*ReachAnyPeer:*MessagesReachTheSrqTheyName*'
check rd-atomics-under-fire on_cable under_fire gtest fabric_tests 'RdUnderFire.*'
# Soft-iWARP never wakes solicited-only arming, and completes a write before it lands or is refused.
check rd-iwarp-behaviour on_iwarp gtest fabric_tests \
  'RdDatagram.*:RdDelivery.*:RdReusedNumber.*-*Solicited*'
check rd-iwarp-restart on_iwarp gtest fabric_process_tests 'RdReusedNumber.*'
check xrc-behaviour on_cable gtest fabric_tests '*Xrc*'
check xrc-processes on_cable gtest fabric_process_tests 'Xrc*'

# Faults come last, because they can leave Soft-RoCE's connection manager unusable.
check stream-kills on_cable killed_stream
check xrc-small-pool-loss on_cable small_pool_with_loss gtest fabric_process_tests '*EightProcesses*'
check stream-loss on_cable lossy_stream
[[ -z ${GUEST_FULL:-} ]] || check stream-outage on_cable interrupted_stream
check routed-kills on_routers killed_stream
check routed-loss on_routers lossy_stream
check routed-outage on_routers interrupted_stream
check iwarp-resets on_iwarp reset_stream --first 1
check iwarp-loss on_iwarp lossy_stream --first 0
[[ -z ${GUEST_FULL:-} ]] || check iwarp-outage on_iwarp interrupted_stream --first 1
