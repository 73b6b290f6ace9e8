#!/bin/bash
# Runs the test binaries in a guest. The arguments are filters and options for the test harness.
set -u

# When one agent attaches or detaches, the kernel skips the fexit probes of all others for the calls in flight.
export RUST_TEST_THREADS=1
# A test keeps a descriptor for each process that it starts.
ulimit -n 16384

matching() { "$1" --list "${@:2}" | sed -n 's/: test$//p'; }

status=0
matched=no
run() {
  [ -n "$(matching "$@")" ] || return 0
  matched=yes
  "$@" || status=1
}

# Filters only add up, so a group is chosen by skipping every other test by its whole name.
mapfile -t only_boot < <(matching guest | sed '/^boot::/d; s/^/--skip=/')
mapfile -t only_smoke < <(matching guest | sed -n '/^boot::/{s/^/--skip=/p;d}; /::smoke_[^:]*$/!s/^/--skip=/p')
mapfile -t only_others < <(matching guest | sed -n '/^boot::\|::smoke_[^:]*$/s/^/--skip=/p')

# These need a kernel that has not loaded fuse yet.
run guest "$@" "${only_boot[@]}"
# The other tests expect fuse, and a filter may have left out the test that loads it.
modprobe fuse || status=1
run guest "$@" "${only_others[@]}"
run live "$@"
# These share an agent, which is still ending when their process has ended.
run guest "$@" "${only_smoke[@]}"

if [ "$matched" = no ]; then
  echo "no test matches: $*"
  exit 1
fi
exit "$status"
