#!/bin/sh
# Installs the Debian packages named in the arguments without starting their services.
set -eu

# A policy that the administrator wrote stays in charge.
policy=/usr/sbin/policy-rc.d
if [ ! -e "$policy" ]; then
  trap 'rm -f "$policy"' EXIT
  trap 'exit 1' HUP INT TERM
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod 755 "$policy"
fi

# One unreachable source need not stop the install, which fails by itself if it lacks a list.
apt-get update -qq || true
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove \
  -o DPkg::Lock::Timeout=600 -o Dpkg::Use-Pty=0 "$@" >/dev/null
