apiVersion: v2
name: mountwatch
description: An eBPF agent that reports why a Kubernetes volume will not mount or unmount
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [csi, ebpf, fuse, nfs, volumes]
