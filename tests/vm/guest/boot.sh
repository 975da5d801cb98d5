#!/bin/bash
# Brings up rxe0, runs the job's command with its output on the second serial port, and powers off.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root OUT=/run/out
echo rdma-vm >/proc/sys/kernel/hostname
echo '127.0.0.1 localhost rdma-vm' >/etc/hosts
ulimit -l unlimited
ulimit -n 65536
ip -batch - <<LINKS
link set lo up
link add d0 mtu 9000 type dummy
addr add 192.0.2.1/24 dev d0
link set d0 up
LINKS
rdma link add rxe0 type rxe netdev d0

stty -F /dev/ttyS1 raw
{
  bash /run/job/command </dev/null 2>&1
  echo $? >/run/job/status
  # A process left behind would hold the pipe open.
  echo rdma-vm-finished
} | sed -u '/rdma-vm-finished$/{s///;/^$/Q;q}' >/dev/ttyS1
sync
echo o >/proc/sysrq-trigger
sleep 60
