# shellcheck shell=bash
# Stages a loop device on a deleted file, one on that device, and one without a file.

mkdir loop-store
mount -t tmpfs store loop-store
mounted loop-store
truncate --size 1M loop-store/image
lower=$(losetup --find --show loop-store/image)
fact loop-inode "$(stat --format %i loop-store/image)"
rm loop-store/image
upper=$(losetup --find --show "$lower")

fact loop-name "${lower#/dev/}"
fact loop-on-file "$(<"/sys/block/${lower#/dev/}/dev")"
fact loop-on-device "$(<"/sys/block/${upper#/dev/}/dev")"

# No other script gets this far in its search for a free device.
losetup /dev/loop99 "$lower"
losetup --detach /dev/loop99
fact loop-detached "$(</sys/block/loop99/dev)"
