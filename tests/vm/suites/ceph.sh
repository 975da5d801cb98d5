# shellcheck shell=bash
# A Ceph monitor, an OSD and a client, all with the RDMA messenger on the emulated SRQ.
# It is not part of CI; docs/contributing.md says how to run it.

source "$SOURCE/tests/vm/suites/common.sh"

command -v ceph-mon ceph-osd rados >/dev/null || fail "install ceph-mon, ceph-osd and ceph-common"

readonly CLUSTER=/run/ceph-cluster FSID=5d1c9a52-7f0e-4b6a-9c3d-2e8f41a7b690
export CEPH_CONF=$CLUSTER/ceph.conf TIME_LIMIT=900 VERBSHIM_LOG=info

# Past the first three, the messenger's settings only make Ceph fit the guest.
write_configuration() {
  mkdir -p "$CLUSTER"/{mon,osd}
  cat >"$CEPH_CONF" <<CONF
[global]
ms_type = async+rdma
ms_async_rdma_device_name = rxe0
ms_async_rdma_gid_idx = 1
ms_async_op_threads = 1
ms_async_rdma_polling_us = 0
ms_async_rdma_receive_buffers = 1024
ms_async_rdma_receive_queue_len = 128
ms_async_rdma_send_buffers = 64
fsid = $FSID
mon_host = v2:$RXE0:3300
public_addr = $RXE0
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = $CLUSTER
log_file = $LOGS/\$name-ceph.log
mon_cluster_log_file = $CLUSTER/cluster.log
mon_data = $CLUSTER/mon
osd_data = $CLUSTER/osd
osd_objectstore = memstore
osd_class_load_list =
osd_open_classes_on_start = false
osd_pool_default_size = 1
osd_crush_chooseleaf_type = 0
CONF
}

objects_read_back() {
  write_configuration
  export LD_PRELOAD=$BUILD/tests/vm/libno_srq.so
  monmaptool --create --fsid "$FSID" --addv a "[v2:$RXE0:3300]" "$CLUSTER/monmap"
  ceph-mon -i a --mkfs --monmap "$CLUSTER/monmap"
  start_server ceph-mon -i a -f
  ceph osd create
  ceph-osd -i 0 --mkfs --no-mon-config
  ceph-osd -i 0 -f &>"$LOGS/osd.log" &
  ceph osd pool create data 1

  local bytes
  for bytes in 100 131072 $((20 << 20)); do
    head -c "$bytes" /dev/urandom >"$LOGS/written"
    rados -p data put "object-$bytes" "$LOGS/written" &>"$LOGS/client.log"
    rados -p data get "object-$bytes" "$LOGS/read" &>>"$LOGS/client.log"
    cmp "$LOGS/written" "$LOGS/read"
  done
  # Reading checks each object's contents, with 16 requests in flight.
  rados -p data bench 5 write -b 262144 --no-cleanup &>>"$LOGS/client.log"
  rados -p data bench 60 seq &>>"$LOGS/client.log"
  expect_log client 'Total reads made: +[1-9]'
  refute_log client 'is not correct'

  expect_emulation "$EMULATED_SRQ"
  expect_log osd "$EMULATED_SRQ"
  refute_log osd "$COMPLAINT"
}

check ceph-objects objects_read_back
