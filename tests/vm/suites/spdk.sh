# shellcheck shell=bash
# SPDK's NVMe-oF target and perf on the emulated SRQ. GUEST_SPDK names a built source folder.
# It is not part of CI; docs/contributing.md says how to run it.

source "$SOURCE/tests/vm/suites/common.sh"

[[ -x ${GUEST_SPDK:-}/build/bin/nvmf_tgt && -x $GUEST_SPDK/build/examples/perf ]] ||
  fail "set GUEST_SPDK to an SPDK folder in which nvmf_tgt and perf have been built"

readonly NQN=nqn.2016-06.io.spdk:c1 DISK_BYTES=$((8 << 20))
export TIME_LIMIT=300 VERBSHIM_LOG=info LD_LIBRARY_PATH=$GUEST_SPDK/build/lib

echo 800 >/proc/sys/vm/nr_hugepages
mkdir /run/huge
mount -t hugetlbfs none /run/huge
modprobe -d "$GUEST_MODULES" nvme-rdma

# listener ADDRESS PORT
listener() {
  cat <<JSON
{"method": "nvmf_subsystem_add_listener", "params": {"nqn": "$NQN", "listen_address":
 {"trtype": "RDMA", "adrfam": "IPv4", "traddr": "$1", "trsvcid": "$2"}}}
JSON
}

start_target() {
  ADDRESS=$1
  cat >"$LOGS/target.json" <<JSON
{"subsystems": [
  {"subsystem": "bdev", "config": [
    {"method": "bdev_malloc_create",
     "params": {"name": "disk", "block_size": 4096, "num_blocks": $((DISK_BYTES / 4096))}}]},
  {"subsystem": "nvmf", "config": [
    {"method": "nvmf_create_transport", "params": {"trtype": "RDMA", "num_shared_buffers": 1024}},
    {"method": "nvmf_create_subsystem", "params": {"nqn": "$NQN", "allow_any_host": true}},
    {"method": "nvmf_subsystem_add_ns",
     "params": {"nqn": "$NQN", "namespace": {"bdev_name": "disk"}}},
    $(listener "$RXE0" 4421), $(listener "$ADDRESS" 4420)]}]}
JSON
  # A function in the background would be a shell of its own, which a signal does not pass.
  start_server env "LD_PRELOAD=$BUILD/tests/vm/libno_srq.so" \
    "$GUEST_SPDK/build/bin/nvmf_tgt" -m 1 -s 768 -u -c "$LOGS/target.json"
  wait_until 30 grep -q 'Listening on .* port 4420' "$LOGS/server.log"
}

# It must end by itself, which it does only when every queue pair has drained.
stop_target() {
  kill -TERM "$SERVER"
  wait_server
  refute_log server "$COMPLAINT"
}

run_perf() {
  no_srq run_client "$GUEST_SPDK/build/examples/perf" -c 2 -s 256 -q 32 -o 4096 "$@" \
    -r "trtype:RDMA adrfam:IPv4 traddr:$ADDRESS trsvcid:4420 subnqn:$NQN"
  expect_log client '^Total +: +[1-9]'
  refute_log client "ERROR|$COMPLAINT"
}

# with_disk FUNCTION: runs it with DISK attached through the kernel's initiator. That is always over
# Soft-RoCE, since over Soft-iWARP it does not connect to this target.
with_disk() {
  echo "transport=rdma,traddr=$RXE0,trsvcid=4421,nqn=$NQN,keep_alive_tmo=60" >/dev/nvme-fabrics
  local controller=(/sys/class/nvme/nvme*)
  local DISK=/dev/${controller[0]##*/}n1
  wait_until 30 test -b "$DISK"
  "$1"
  echo 1 >"${controller[0]}/delete_controller"
}

read_disk() { dd if="$DISK" of="$LOGS/read" bs=128K iflag=direct status=none; }

# A write of 4 KiB travels inside its command, so its data passes through the SRQ.
random_data_reads_back() {
  head -c "$DISK_BYTES" /dev/urandom >"$LOGS/written"
  dd if="$LOGS/written" of="$DISK" bs=4K oflag=direct status=none
  read_disk
  cmp "$LOGS/written" "$LOGS/read"
}

# perf fills each block with one byte from 1 to 8, and writes from the start of the disk.
holds_what_perf_wrote() {
  read_disk
  python3 - "$LOGS/read" <<'PYTHON'
import sys

data = open(sys.argv[1], "rb").read().rstrip(b"\0")
blocks = {data[at : at + 4096] for at in range(0, len(data), 4096)}
sys.exit(blocks != {bytes([value]) * 4096 for value in range(1, 9)})
PYTHON
}

# serve ADDRESS QUEUE_PAIRS [LAST_FUNCTION]
serve() {
  start_target "$1"
  run_perf -w write -t 2 -P "$2" --rdma-srq-size 1024
  expect_log client "$EMULATED_SRQ"
  with_disk holds_what_perf_wrote
  run_perf -w randrw -M 50 -t 2 -P "$2"
  [[ -z ${3:-} ]] || with_disk "$3"
  stop_target
}

on_roce() {
  serve "$RXE0" "$1" random_data_reads_back
  expect_log server "$EMULATED_SRQ"
}

# With the defaults the target keeps its private queues on iWARP, and only perf insists on an SRQ.
on_iwarp() {
  iwarp_device
  serve "$SIW0" 4
  if [[ ${VERBSHIM_SRQ:-} == always ]]; then
    expect_log server 'siw0: emulating an SRQ'
  else
    refute_log server 'siw0: emulating an SRQ'
  fi
}

check spdk-4-queue-pairs on_roce 4
check spdk-16-queue-pairs on_roce 16
for start in {1..10}; do
  check "spdk-iwarp-start-$start" on_iwarp
  VERBSHIM_SRQ=always check "spdk-iwarp-target-srq-start-$start" on_iwarp
done
