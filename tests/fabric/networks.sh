# shellcheck shell=bash
# The three networks that streams cross. Each on_* function prepares one and runs a command with:
#   TEST_DEVICE, TEST_PEER_DEVICE, TEST_GID_INDEX   for the test programs
#   LINKS                                           the interfaces by which packets leave
#   SWITCH_LINK                                     a function that takes `down` or `up`

on_cable() {
  two_devices
  TEST_DEVICE=rxa TEST_PEER_DEVICE=rxb LINKS='va vb' SWITCH_LINK=switch_cable "$@"
}

# The interfaces stay up: Soft-RoCE's connection manager never recovers from a failed send.
switch_cable() {
  if [[ $1 == down ]]; then impair_link loss 100%; else restore_link; fi
}

on_iwarp() {
  iwarp_device
  TEST_DEVICE=siw0 TEST_PEER_DEVICE=siw0 TEST_GID_INDEX=0 LINKS=lo SWITCH_LINK=switch_loopback "$@"
}

switch_loopback() {
  if [[ $1 == down ]]; then
    tc qdisc replace dev lo root netem loss 100%
  else
    tc qdisc del dev lo root
  fi
}

# rxe_west 10.1.0.1 --> router `forth` --> rxe_east 10.2.0.1
#                   <-- router `back`  <--
# Soft-RoCE works in the first network namespace only, so the routers have namespaces of their own.
on_routers() {
  has_device rxe_east || add_routers
  local forth back
  forth=$(forwarded forth east) back=$(forwarded back west)
  TEST_DEVICE=rxe_west TEST_PEER_DEVICE=rxe_east LINKS='host_west host_east' \
    SWITCH_LINK=switch_router "$@"
  forth=$(($(forwarded forth east) - forth)) back=$(($(forwarded back west) - back))
  note "$forth packets went east through one router and $back west through the other"
  ((forth > 200 && back > 200)) || fail "the traffic did not pass through both routers"
}

# forwarded ROUTER SIDE: packets that it has sent to that side.
forwarded() { ip netns exec "$1" cat "/sys/class/net/$2/statistics/tx_packets"; }

switch_router() { ip -n forth link set east "$1"; }

add_routers() {
  local name
  sysctl -qw net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.rp_filter=0
  for name in wires forth back; do ip netns add "$name"; done
  add_subnet west 10.1.0 10.2.0.0/24 10.1.0.253
  add_subnet east 10.2.0 10.1.0.0/24 10.2.0.254
  add_router forth 253
  add_router back 254
  wait_until 30 has_address rxe_west
  wait_until 30 has_address rxe_east
}

# add_subnet SIDE PREFIX OTHER_SUBNET GATEWAY
add_subnet() {
  ip -batch - <<COMMANDS
link add host_$1 type veth peer name wire_$1 netns wires
addr add $2.1/24 dev host_$1
link set host_$1 up
route add $3 via $4 dev host_$1 metric 10
COMMANDS
  ip -n wires -batch - <<COMMANDS
link set wire_$1 up
link add link wire_$1 name $1 netns forth type macvlan
link add link wire_$1 name $1 netns back type macvlan
COMMANDS
  rdma link add "rxe_$1" type rxe netdev "host_$1"
}

# add_router NAME HOST_NUMBER
add_router() {
  ip -n "$1" -batch - <<COMMANDS
addr add 10.1.0.$2/24 dev west
addr add 10.2.0.$2/24 dev east
link set west up
link set east up
COMMANDS
  ip netns exec "$1" sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.rp_filter=0
}
