# shellcheck shell=bash
# Stages the FUSE connections that read_tests.rs reads.

serve() {
  mkdir "$2"
  bindfs -f "$1" "$2" &
  await grep -q " /tmp/$2 " /proc/self/mountinfo
  stat --file-system "$2" >/dev/null
  mounted "$2"
}

mkdir fuse-source
serve fuse-source fuse-idle

serve fuse-source fuse-killed
kill -KILL $!

serve fuse-source fuse-stopped
stopped=$!
# This daemon reads a request, and then waits for the stopped one.
serve fuse-stopped fuse-blocked
blocked=$!

kill -STOP "$stopped"
await grep -q '^State:.T' "/proc/$stopped/status"
waiter fuse-unread fuse-stopped request_wait_answer
waiter fuse-second fuse-stopped request_wait_answer
waiter fuse-read fuse-blocked request_wait_answer
await grep -q request_wait_answer "/proc/$blocked/stack"
