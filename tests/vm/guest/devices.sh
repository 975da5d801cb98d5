# shellcheck shell=bash
# The guest's devices, what can be taken from them, and what the kernel holds on them.

# Each Soft-RoCE device has its address at GID index 1. rxe0's packets never reach a link.
declare -rx RXE0=192.0.2.1 RXA=198.51.100.1 RXB=198.51.100.2 SIW0=203.0.113.1

has_device() { [[ -d /sys/class/infiniband/$1 ]]; }
has_address() { grep -qs ffff: "/sys/class/infiniband/$1/ports/1/gids/1"; }

# Adds rxa and rxb, joined by the veth pair va and vb. They stay until the guest stops.
two_devices() {
  ! has_device rxb || return 0
  sysctl -qw net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.rp_filter=0
  ip -batch - <<LINKS
link add va address 02:00:00:00:00:0a mtu 9000 type veth peer name vb address 02:00:00:00:00:0b mtu 9000
addr add $RXA/24 dev va
addr add $RXB/24 dev vb
link set va up
link set vb up
neigh add $RXB dev va lladdr 02:00:00:00:00:0b
neigh add $RXA dev vb lladdr 02:00:00:00:00:0a
LINKS
  rdma link add rxa type rxe netdev va
  rdma link add rxb type rxe netdev vb
  wait_until 30 has_address rxa
  wait_until 30 has_address rxb
}

# Adds siw0, Soft-iWARP. It stays until the guest stops.
iwarp_device() {
  ! has_device siw0 || return 0
  ip -batch - <<LINKS
link add d1 type dummy
addr add $SIW0/24 dev d1
link set d1 up
LINKS
  rdma link add siw0 type siw netdev d1
}

# impair_link NETEM_ARGUMENTS...: both ways between rxa and rxb, such as `loss 10% reorder 5%`.
impair_link() {
  two_devices
  : >/run/impaired
  tc qdisc replace dev va root netem "$@"
  tc qdisc replace dev vb root netem "$@"
}

restore_link() {
  tc qdisc del dev va root
  tc qdisc del dev vb root
  rm /run/impaired
}

# How many packets impair_link has dropped, both ways together.
dropped_packets() {
  tc -statistics qdisc show | awk '/^qdisc/ {netem = $2 == "netem"} netem && /dropped/ {sum += $7}
                                   END {print sum + 0}'
}

# no_srq COMMAND...: every device looks as if it had no SRQ.
no_srq() { LD_PRELOAD="$BUILD/tests/vm/libno_srq.so${LD_PRELOAD:+ $LD_PRELOAD}" "$@"; }

# kernel_count KIND [FILTER...]: programs' objects, such as `kernel_count qp type RC pid 12`.
# KIND is qp, srq, cq, mr, pd or cm_id.
kernel_count() { rdma resource show "$@" | awk '/ pid / {count++} END {print count + 0}'; }

# two_links: makes four new devices in place of the last, since Soft-RoCE's connection manager does
# not recover from a link that has been down. NEAR and FAR, which is at FAR_IP, are joined by
# one veth pair, and NEAR_STANDBY and FAR_STANDBY by another. Each interface is named v and its
# device. VERBSHIM_CONFIG gives the first two their standbys.
# shellcheck disable=SC2034  # The suites use these.
two_links() {
  local count=1
  if [[ -e /run/two-links ]]; then
    count=$(</run/two-links)
    ip -batch - <<<"link del vnear$count"$'\n'"link del vnear${count}s"
    count=$((count + 1))
  else
    # FAR_IP is this host's too, so a program that names no source would otherwise get FAR.
    ip -batch - <<RULES
rule add pref 10 iif lo lookup 7
rule add pref 20 lookup local
rule del pref 0
RULES
  fi
  echo "$count" >/run/two-links
  NEAR=near$count FAR=far$count NEAR_STANDBY=near${count}s FAR_STANDBY=far${count}s
  FAR_IP=198.18.$count.2
  add_link "$NEAR" "$FAR" "198.18.$count"
  add_link "$NEAR_STANDBY" "$FAR_STANDBY" "198.19.$count"
  ip route add "$FAR_IP" dev "v$NEAR" table 7
  export VERBSHIM_CONFIG=/run/two-links.conf
  printf '[device %s]\npool_standby = %s\n' "$NEAR" "$NEAR_STANDBY" "$FAR" "$FAR_STANDBY" \
    >"$VERBSHIM_CONFIG"
}

# add_link DEVICE DEVICE PREFIX
add_link() {
  sysctl -qw net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.rp_filter=0
  ip -batch - <<LINKS
link add v$1 mtu 9000 type veth peer name v$2 mtu 9000
addr add $3.1/24 dev v$1
addr add $3.2/24 dev v$2
link set v$1 up
link set v$2 up
LINKS
  ip -batch - <<NEIGHBOURS
neigh add $3.2 dev v$1 lladdr $(<"/sys/class/net/v$2/address")
neigh add $3.1 dev v$2 lladdr $(<"/sys/class/net/v$1/address")
NEIGHBOURS
  rdma link add "$1" type rxe netdev "v$1"
  rdma link add "$2" type rxe netdev "v$2"
  wait_until 30 has_address "$1"
  wait_until 30 has_address "$2"
}

# impair_first_link NETEM_ARGUMENTS...: both ways between NEAR and FAR.
impair_first_link() {
  tc qdisc replace dev "v$NEAR" root netem "$@"
  tc qdisc replace dev "v$FAR" root netem "$@"
}

# cut_first_link loss|down|delete: the last blocks until the programs have exited.
cut_first_link() {
  case $1 in
    loss) impair_first_link loss 100% ;;
    down) ip link set "v$NEAR" down ;;
    delete) rdma link delete "$NEAR" & ;;
  esac
}

# has_received DEVICE PACKETS
has_received() { (($(<"/sys/class/infiniband/$1/ports/1/hw_counters/rcvd_pkts") >= $2)); }
