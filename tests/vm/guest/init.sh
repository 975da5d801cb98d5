#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: lays a writable overlay over the host's files and moves into it.
/bin/busybox --install -s /bin
while read -r module; do insmod "/modules/$module"; done </modules/order
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t tmpfs -o mode=755 tmpfs /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/shm /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
mount -t tmpfs tmpfs /new/run
mkdir /new/run/job /new/run/out
mount -t 9p -o "$options" job /new/run/job
mount -t 9p -o "$options" out /new/run/out
exec switch_root /new /bin/bash /run/job/boot
