#!/bin/sh
# A guest's PID 1 once its root is in place: runs the job and leaves its exit status for the host.
export PATH=/stage/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
export STAGE_AGENT=/stage/bin/mountwatch STAGE_ACTOR=/stage/bin/actor STAGE_OUT=/stage/out
unset TERM
# shellcheck source=/dev/null
. /stage/variables

# The job has a terminal of its own, so that kernel messages do not cut into its lines.
exec >/dev/hvc0 2>&1 </dev/null
stty -onlcr <&1
bash /stage/job.sh
echo $? >"$STAGE_OUT/exit-status"
/stage/busybox poweroff -nf
