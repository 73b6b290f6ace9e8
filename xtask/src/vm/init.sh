#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process: assembles the root filesystem and moves into it.
set -eu
/bin/busybox --install -s /bin

for module in /modules/*; do insmod "$module"; done

share() { mkdir -p "$2" && mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"; }
fresh() { mkdir -p "$2" && mount -t "$1" -o "${3:-rw}" "$1" "$2"; }

share root /lower ro,cache=loose
fresh tmpfs /scratch
mkdir /scratch/upper /scratch/work /new
mount -t overlay -o lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work root /new

cd /new
fresh proc proc
fresh sysfs sys
fresh cgroup2 sys/fs/cgroup
fresh devtmpfs dev
fresh devpts dev/pts
fresh tmpfs dev/shm
fresh tmpfs run mode=755
fresh tmpfs tmp
fresh tmpfs stage mode=755
cp -a /stage/. /bin/busybox stage/
share out stage/out cache=none
share modules lib/modules ro,cache=loose
mkdir -p host
mount -o bind /lower host

ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
# As udev would: opening one of these nodes loads its module.
grep -hv '^#' lib/modules/*/modules.devname | while read -r _ node number; do
  [ ! -e "dev/$node" ] || continue
  mkdir -p "$(dirname "dev/$node")"
  number=${number#?}
  mknod -m 600 "dev/$node" c "${number%:*}" "${number#*:}"
done
chmod 666 dev/fuse
ip link set lo up
hostname guest

exec switch_root /new /stage/busybox sh /stage/supervise.sh
