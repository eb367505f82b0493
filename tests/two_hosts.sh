#!/usr/bin/env bash
# Trains across two hosts, made of namespaces, under mpirun over TCP. It needs root, or user
# namespaces.
# Usage: tests/two_hosts.sh [BUILD_FOLDER]
set -euo pipefail

# shellcheck source=tests/support/hosts.sh
. "$(dirname "$0")/support/hosts.sh"

# What mpirun calls in place of ssh.
cat >agent <<END
#!/bin/sh
shift
exec nsenter --target $south --net --uts --mount sh -c "\$*"
END
chmod +x agent

mpirun=(mpirun --allow-run-as-root --bind-to none --host "north:2,south:2" --mca pml ob1
    --mca btl "self,tcp" --mca btl_tcp_if_include wire --mca mpi_yield_when_idle 1
    --mca plm_rsh_agent "$PWD/agent" -x OMP_NUM_THREADS)

"${mpirun[@]}" "${train[@]}" --max_steps 20 --output_dir plain >log 2>&1 || fail "two hosts"
compare_with_one_host plain 20
n_sent=$(awk '$1 == "wire:" { print $10 }' /proc/net/dev)
[ "$n_sent" -gt 1000000 ] || fail "only $n_sent bytes went to the other host"
echo "ok: 2 hosts x 2 ranks give the bits of 4 ranks on one host"

if "${mpirun[@]}" "${train[@]}" --max_steps 20 --output_dir unshared/out >log 2>&1; then
    fail "a folder that is not shared was accepted"
fi
grep -q 'north (rank 0) does not share .* with south (rank 2);' log || fail "south is not named"
[ -z "$(ls -A unshared)$(on_south ls -A unshared)" ] || fail "the refused run left files"
echo "ok: a folder that south does not share is refused"

"${mpirun[@]}" "${train[@]}" --max_steps 1000000 --output_dir stopped >log 2>&1 &
job=$!
wait_until has_steps stopped 2
kill -USR1 $job
wait_until test -f stopped/latest
saved=$(tr -dc 0-9 <stopped/latest)
wait_until has_steps stopped $((saved + 2))
echo "ok: SIGUSR1 to mpirun saves step $saved, and the run goes on"

victim=$(pgrep --newest --exact --ns "$south" --nslist net zero_train)
kill -KILL "$victim"
killed_at=$SECONDS
if wait $job; then
    fail "mpirun did not notice a dead rank"
fi
wait_until no_rank_is_left
grep -q 'rank [23] .* on node south exited on signal 9' log || fail "the dead rank is not named"
echo "ok: a rank killed on south is named, and all had ended $((SECONDS - killed_at)) s later"

"${mpirun[@]}" "${train[@]}" --max_steps $((saved + 5)) --output_dir stopped >log 2>&1 ||
    fail "resuming"
grep -q "after step $saved" log || fail "the run did not resume"
compare_with_one_host stopped $((saved + 5))
echo "ok: the same command then ends in the bits of a run that was never stopped"
