# shellcheck shell=bash
# Stages an ext4 and an XFS filesystem that work, and one of each that is shut down.

for state in healthy shut-down; do
  truncate --size 32M "ext4-$state.img" "xfs-$state.img"
  mkfs.ext4 -q "ext4-$state.img"
  # The smallest supported size takes too long to format under emulation.
  mkfs.xfs -q --unsupported "xfs-$state.img"
  for type in ext4 xfs; do
    mkdir "$type-$state"
    mount -t "$type" -o loop "$type-$state.img" "$type-$state"
    mounted "$type-$state"
  done
done
xfs_io -x -c shutdown ext4-shut-down
xfs_io -x -c shutdown xfs-shut-down
