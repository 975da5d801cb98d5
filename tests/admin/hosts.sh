# shellcheck shell=bash
# verbshim check and bench between two hosts, for which rxa and rxb stand, and standby devices.
# guest.sh loads this.

# meet COMMAND [SERVER_PREFIX...] -- [CLIENT_PREFIX...]: each end runs as an ordinary user on a
# device without SRQ. The client adds CLIENT_OPTIONS. Both must end alike, and STATUS says how.
meet() {
  local command=$1 server_prefix=() server_status=0 options
  shift
  while [[ $1 != -- ]]; do server_prefix+=("$1") && shift; done
  shift
  read -ra options <<<"${CLIENT_OPTIONS:-}"
  two_devices
  start_server no_srq "${server_prefix[@]:-as_user}" verbshim "$command" --server -d "${SERVER_DEVICE:-rxa}"
  report client no_srq "${@:-as_user}" verbshim "$command" -d "${CLIENT_DEVICE:-rxb}" "${options[@]}" "$RXA"
  wait "$SERVER" || server_status=$?
  expect_equal "the server's exit status" "$server_status" "$STATUS"
  expect_equal "the server's report" "$(sed '1d; /^status . from: /d' "$LOGS/server.log")" \
    "$(<"$LOGS/client.log")"
}

# expect_cause REGEX: it is the only problem that is named.
expect_cause() {
  expect_equal "the exit status" "$STATUS" 1
  expect_log client "^  - $1"
  expect_equal "problems named" "$(grep -c '^  - ' "$LOGS/client.log")" 1
}

tests_that() { awk -v result="$1" '/^  [a-z]/ && $2 == result {printf "%s ", $1}' "$LOGS/client.log"; }

packets_sent() { cat "/sys/class/net/$1/statistics/tx_packets"; }

# drop LINK U32_MATCH...: until the check ends, the link drops such packets as they arrive.
drop() {
  tc qdisc add dev "$1" ingress
  # shellcheck disable=SC2064  # The link is known only now.
  trap "tc qdisc del dev $1 ingress" EXIT
  tc filter add dev "$1" ingress protocol ip u32 "${@:2}" action drop
}

hosts_pass_on_roce() {
  two_devices
  local before=("$(packets_sent va)" "$(packets_sent vb)")
  meet check --
  expect_equal "the exit status" "$STATUS" 0
  expect_equal "tests passed" "$(tests_that passed)" \
    "reach rc rdma_cm srq xrc rd cq_ex qp_ex cq_resize inline_data query_qp "
  (($(packets_sent va) > before[0] + 500 && $(packets_sent vb) > before[1] + 500)) ||
    fail "the messages did not cross the link both ways"
}

hosts_pass_on_iwarp() {
  SERVER_DEVICE=siw0 CLIENT_DEVICE=siw0 meet check --
  expect_equal "the exit status" "$STATUS" 0
  expect_equal "tests passed" "$(tests_that passed)" \
    "reach rc srq xrc rd cq_ex qp_ex cq_resize inline_data query_qp "
}

no_plugin_is_named() {
  meet check without_plugin --
  expect_cause "Programs on the server do not load the plugin"
  expect_equal "tests failed" "$(tests_that FAILED)" "srq xrc rd "
  expect_log client '^  cq_ex +passed .*not emulated on the server'
}

pool_ports_are_named() {
  meet check -- as_user env VERBSHIM_POOL_PORTS=30000-30999
  expect_cause "pool_ports differs: the client has 30000-30999, and the server has 20480-28671"
  expect_equal "tests failed" "$(tests_that FAILED)" "xrc rd "
}

pool_allow_is_named() {
  meet check as_user env VERBSHIM_POOL_ALLOW=192.0.2.0/24 -- as_user env VERBSHIM_POOL_ALLOW="$RXA/32"
  expect_cause "The server's pool_allow \(192.0.2.0/24\) does not admit the client's address, $RXB"
  expect_equal "tests failed" "$(tests_that FAILED)" "xrc rd "
}

a_firewall_is_named() {
  two_devices
  drop va match ip protocol 17 0xff match ip dport 4791 0xffff
  meet check --
  expect_cause ".* no RDMA passes between $RXB and $RXA: a firewall"
  expect_log client "Open UDP port 4791"
}

a_firewall_is_named_on_iwarp() {
  drop lo match ip protocol 6 0xff match ip dport 20480 0xf000
  SERVER_DEVICE=siw0 CLIENT_DEVICE=siw0 meet check --
  expect_cause ".*: a firewall"
  expect_log client "Open the TCP ports of pool_ports, 20480-28671"
}

a_small_mtu_is_named() {
  two_devices
  drop va match u16 0x1000 0x1000 at 2 # The IP header's length field.
  meet check --
  expect_cause "Short messages pass .* long ones are lost"
}

the_address_kind_is_named() {
  CLIENT_OPTIONS='-g 0' meet check --
  expect_cause "The kinds of address differ: the client has RoCE v2 over link-local IPv6, and the server has RoCE v2 over IPv4"
}

# locked_memory_is_named KIB TEST: with this limit, that test fails, and is the last.
locked_memory_is_named() {
  meet check as_user prlimit --memlock=$(($1 << 10)) --
  expect_cause "The server's locked-memory limit of $1K is too low"
  expect_equal "tests failed" "$(tests_that FAILED)" "$2 "
}

locked_memory_is_named_in_loopback() {
  USER_MEMLOCK=65536 report client as_user verbshim check -d rxe0
  expect_cause "The locked-memory limit of 64K is too low"
}

# expect_figures ROW...: each row has three figures above zero, with their ratios.
expect_figures() {
  local figure='\| [0-9.]*[1-9][0-9.]* \([0-9.]+-[0-9.]+\) +\| [0-9.]+ +'
  expect_equal "the exit status" "$STATUS" 0
  expect_equal "the rows" "$(sed -nE "s/^\| ([^|]*[a-z]) +($figure){3}\|$/\1/p" "$LOGS/client.log")" \
    "$(printf '%s\n' "$@")"
}

bench_on_one_host() {
  report client as_user verbshim bench -d "$1" --rounds "$2" --milliseconds 20
  expect_figures {RC,SRQ}', bare device' {SRQ,XRC,RD}', emulated'
}

bench_between_hosts() {
  CLIENT_OPTIONS='--rounds 1 --milliseconds 20' meet bench --
  expect_figures 'RC, bare device' {SRQ,XRC,RD}', emulated'
  expect_log server "of 1 x 20 ms"
}

# Standby devices with a fault each: an interface that is down, one with no address, and a device
# file that is closed to users.
add_faulty_devices() {
  local name
  for name in down bare shut; do
    ip link add "if_$name" type dummy
    [[ $name == down ]] || ip link set "if_$name" up
    rdma link add "rxe_$name" type rxe netdev "if_$name"
  done
  chmod 600 "/dev/infiniband/$(grep -l rxe_shut /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5)"
}

standbys_are_tested() {
  two_devices
  VERBSHIM_POOL_STANDBY='RXA, Rxe0, rxq' report client as_user verbshim check -d rxe0
  expect_log client "^  standby rxa +passed .* at $RXA"
  expect_log client "^  standby rxq +FAILED"
  refute_log client "standby [rR]xe0"
  expect_cause "The standby rxq of rxe0 cannot work: there is no such device"
  expect_log client "The devices are: .*rxa"
}

faulty_standbys_are_named() {
  add_faulty_devices
  meet check as_user env VERBSHIM_POOL_STANDBY=rxe_down,rxe_bare,rxe_shut VERBSHIM_POOL_ALLOW="$RXB/32" \
    -- as_user env VERBSHIM_POOL_STANDBY=siw0,rxe0
  expect_equal "the exit status" "$STATUS" 1
  expect_log client "On the server: The standby rxe_down of rxa cannot work: it has no active port"
  expect_log client "On the server: The standby rxe_bare of rxa cannot work: it has no IP(v4)? address"
  expect_log client "On the server: The standby rxe_shut of rxa cannot work: it cannot be opened"
  expect_log client "On the client: The standby siw0 of rxb cannot work: it is iWARP and rxb is RoCE"
  expect_log client "The server's pool_allow .* does not admit the client's standby, $RXE0"
}

check hosts-roce hosts_pass_on_roce
check hosts-iwarp hosts_pass_on_iwarp
check hosts-no-plugin no_plugin_is_named
check hosts-pool-ports pool_ports_are_named
check hosts-pool-allow pool_allow_is_named
check hosts-firewall a_firewall_is_named
check hosts-mtu a_small_mtu_is_named
check hosts-address-kind the_address_kind_is_named
check hosts-locked-memory locked_memory_is_named 64 reach
check hosts-locked-memory-in-plugin locked_memory_is_named 700 srq
check check-locked-memory locked_memory_is_named_in_loopback
check bench-roce bench_on_one_host rxe0 2
check bench-hosts bench_between_hosts
if [[ -n ${GUEST_FULL:-} ]]; then
  check hosts-firewall-iwarp a_firewall_is_named_on_iwarp
  check bench-iwarp bench_on_one_host siw0 1
fi
check standby standbys_are_tested
check standby-faults faulty_standbys_are_named
