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

# Filters only add up, so one group is chosen by skipping the other's tests.
mapfile -t skip_boot < <(matching guest | sed -n 's/^boot::/--skip=&/p')
mapfile -t skip_others < <(matching guest | sed '/^boot::/d; s/^/--skip=/')

# These need a kernel that has not loaded fuse yet.
run guest "$@" "${skip_others[@]}"
run guest "$@" "${skip_boot[@]}"
run live "$@"

if [ "$matched" = no ]; then
  echo "no test matches: $*"
  exit 1
fi
exit "$status"
