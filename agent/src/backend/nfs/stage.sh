# shellcheck shell=bash
# Stages an NFS mount whose server has stopped, and mounts of versions 3 and 4 that have done some I/O.

modprobe --all nfsd nfsv3 nfsv4 veth
mkdir nfs-export nfs-stopped nfs-3 nfs-4
mount -t tmpfs export nfs-export
export_it="mount -t nfsd nfsd /proc/fs/nfsd
  mount -t tmpfs state /var/lib/nfs
  touch /var/lib/nfs/etab /var/lib/nfs/rmtab
  exportfs -i -o rw,no_root_squash,fsid=0,insecure '*:/tmp/nfs-export'"

ip netns add far
ip link add near type veth peer name eth0 netns far
ip address add 10.77.0.1/24 dev near
ip link set near up
ip netns exec far sh -ec "ip address add 10.77.0.2/24 dev eth0
  ip link set eth0 up
  ip link set lo up
  $export_it
  rpc.mountd --no-nfs-version 3
  rpc.nfsd --no-nfs-version 3 --port 2050 --grace-time 10 2"
mount -t nfs4 -o vers=4.0,port=2050,hard 10.77.0.2:/ nfs-stopped
mounted nfs-stopped

mkdir -p /run/rpcbind
rpcbind
sh -ec "$export_it
  rpc.mountd
  rpc.nfsd --grace-time 10 2"
mount -t nfs -o vers=3,nolock 127.0.0.1:/tmp/nfs-export nfs-3
mount -t nfs4 -o vers=4.1 127.0.0.1:/ nfs-4

# Sums an awk expression over the lines of a mount's statistics that match: statistic NAME PATTERN EXPRESSION
statistic() {
  awk -v path="/tmp/$1" "/^device/ { own = \$5 == path } own && /$2/ { sum += $3 } END { print sum }" /proc/self/mountstats
}

for name in nfs-3 nfs-4; do
  mounted "$name"
  dd if=/dev/zero of="$name/$name" bs=4096 count=5 oflag=direct status=none
  dd if="$name/$name" of=/dev/null bs=4096 count=3 iflag=direct status=none
  fact "$name-reads" "$(statistic "$name" '^[ \t]*READ:' "\$2 - \$10")"
  fact "$name-writes" "$(statistic "$name" '^[ \t]*(WRITE|COMMIT):' "\$2 - \$10")"
done
fact nfs-3-replies "$(statistic nfs-3 xprt: "\$9")"
fact nfs-network "$(stat --dereference --format %i /proc/self/ns/net)"

ip netns exec far sh -ec "mount -t nfsd nfsd /proc/fs/nfsd; rpc.nfsd 0"
waiter nfs-waiter nfs-stopped rpc_wait_bit
