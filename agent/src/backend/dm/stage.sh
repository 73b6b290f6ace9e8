# shellcheck shell=bash
# Stages a disk with two partitions. The first is under a suspended mapping, which is under an active one.

note() {
  local name
  name=$(basename "$(realpath "$2")")
  fact "$1" "$(<"/sys/class/block/$name/dev")"
  fact "$1-name" "$name"
}

modprobe --all dm-mod loop
truncate --size 8M disk.img
disk=$(losetup --find --show --partscan disk.img)
addpart "$disk" 1 2048 4096
addpart "$disk" 2 8192 4096
dmsetup create lower --noudevsync --table "0 4096 linear ${disk}p1 0"
dmsetup create upper --noudevsync --table "0 4096 linear /dev/dm-0 0"
dd if=/dev/zero of="${disk}p2" bs=4096 count=5 oflag=direct status=none
dd if="${disk}p2" of=/dev/null bs=4096 count=3 iflag=direct status=none
dmsetup suspend lower --noudevsync

note disk "$disk"
note mapped-partition "${disk}p1"
note used-partition "${disk}p2"
note dm-suspended /dev/dm-0
note dm-active /dev/dm-1
