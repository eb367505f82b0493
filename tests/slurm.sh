#!/usr/bin/env bash
# Starts a Slurm of its own on two hosts made of namespaces, and trains under srun and sbatch, with
# zero_train and with a PyTorch script. It needs root, and installs Debian's Slurm if it is missing.
# CZERO_TEST_PYTHON may name an interpreter that has PyTorch.
# Usage: tests/slurm.sh [BUILD_FOLDER]
set -euo pipefail

prepare() {
    if [ "$(id -u)" != 0 ]; then
        echo "slurmd needs root; run this with sudo." >&2
        exit 1
    fi
    "$root/tools/packages.sh" slurm python
    [ -n "${CZERO_TEST_PYTHON:-}" ] || "$root/tests/python/setup.sh" "$build/python-venv"
}

# shellcheck source=tests/support/hosts.sh
. "$(dirname "$0")/support/hosts.sh"

start_slurm() {
    chmod 755 .
    mkdir state north south
    mungekey --create --keyfile "$PWD/munge.key"
    munged --foreground --force --socket "$PWD/munge" --key-file munge.key --pid-file munge.pid \
        --seed-file munge.seed 2>munge.log &
    wait_until test -S munge

    export SLURM_CONF=$PWD/slurm.conf
    cat >slurm.conf <<END
ClusterName=czero
SlurmctldHost=north
AuthInfo=socket=$PWD/munge,cred_expire=10
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/state/pid
SlurmdSpoolDir=$PWD/%n
SlurmdPidFile=$PWD/%n/pid
TmpFS=$PWD/unshared
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=north,south CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
    slurmctld -D 2>slurmctld.log &
    slurmd -D 2>north.log &
    on_south slurmd -D 2>south.log &
    wait_until has_idle_nodes
}

has_idle_nodes() { [ "$(sinfo --noheader --format '%D %t' 2>log)" = '2 idle' ]; }
has_no_jobs() { [ -z "$(squeue --noheader)" ]; }

start_slurm
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_mpi_yield_when_idle=1
srun=(srun --nodes 2 --kill-on-bad-exit --time 10)
sbatch=(sbatch --quiet --output log --open-mode append --nodes 2 --time 10)

# zero_train

"${srun[@]}" --ntasks 4 --ntasks-per-node 2 --mpi=pmix "${train[@]}" --max_steps 20 \
    --output_dir pmix >log 2>&1 || fail "srun --mpi=pmix"
compare_with_one_host pmix 20
echo "ok: zero_train under srun --mpi=pmix gives the bits of 4 ranks on one host"

# Debian's Open MPI 4 does not speak PMI-2, and then ends the process itself.
declare -A remedies=([none]='zero_train: error: .*srun --mpi=pmix' [pmi2]='PMIx support|--mpi=pmix')
for mpi in none pmi2; do
    if "${srun[@]}" --mpi=$mpi "${train[@]}" --max_steps 20 --output_dir $mpi >log 2>&1; then
        fail "srun --mpi=$mpi was accepted"
    fi
    grep -Eq "${remedies[$mpi]}" log || fail "--mpi=$mpi names no remedy"
    [ ! -e $mpi ] || fail "the refused run left files"
    echo "ok: zero_train under srun --mpi=$mpi is refused, with the remedy"
done

for mpi in none pmi2 pmix; do
    srun --ntasks 1 --mpi=$mpi "${train[@]}" --nproc 4 --max_steps 20 --output_dir lone-$mpi \
        >log 2>&1 || fail "--nproc in a lone task, with --mpi=$mpi"
    cmp {lone-$mpi,pmix}/model.safetensors || fail "the models differ"
done
echo "ok: so does --nproc 4 in a lone task, with each --mpi"

"${sbatch[@]}" --wait --ntasks-per-node 2 <<END || fail "mpirun in a batch script"
#!/bin/bash
mpirun --allow-run-as-root --bind-to none ${train[*]@Q} --max_steps 20 --output_dir mpirun
END
cmp {mpirun,pmix}/model.safetensors || fail "the models differ"
echo "ok: so does mpirun in a batch script"

# The manual's script. The step count is read at each start, so that the first cannot finish.
echo 1000000 >n_steps
: >log
job=$("${sbatch[@]/--quiet/--parsable}" --ntasks-per-node 2 --requeue <<END
#!/bin/bash
srun --mpi=pmix --kill-on-bad-exit ${train[*]@Q} --max_steps \$(cat n_steps) --output_dir requeued
status=\$?
if [ \$status = 143 ]; then
    echo \$((\$(tr -dc 0-9 <requeued/latest) + 5)) >n_steps
    scontrol requeue "\$SLURM_JOB_ID"
fi
exit \$status
END
)
wait_until has_steps requeued 2
scancel --signal TERM "$job" # To the steps and not to the script, as --signal=TERM@300 does.
wait_until has_no_jobs
grep -q "after step $(($(cat n_steps) - 5))" log || fail "the job did not resume"
compare_with_one_host requeued "$(cat n_steps)"
echo "ok: a job saves at SIGTERM, requeues itself, and ends in the bits of one that never stopped"

# The front end

python=${CZERO_TEST_PYTHON:-$build/python-venv/bin/python}
export CZERO_LIBRARY=$build/lib/libczero.so PYTHONPATH=$root/python
echo '{"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 3}}' >config.json
script=("$root/tests/python/engine/script.py" --deepspeed_config config.json)
mkdir local
"$python" -m torch.distributed.run --nproc-per-node 3 "${script[@]}" local/model.pt >log 2>&1 ||
    fail "torchrun"

# Two ranks are on north, and one is on south.
check_script() {
    [ "$(grep -o 'rank . is local rank .' log | sort | tr -dc 0-9)" = 001120 ] ||
        fail "the local ranks are wrong"
    cmp {"$1",local}/model.pt || fail "the models differ"
}

for mpi in none pmi2 pmix; do
    mkdir script-$mpi
    : >log
    # The allocation has room for all of the step's tasks on one node.
    "${sbatch[@]}" --wait --ntasks-per-node 4 <<END || fail "a script under srun --mpi=$mpi"
#!/bin/bash
${srun[*]} --ntasks 3 --distribution plane=2 --mpi=$mpi \
    ${python@Q} ${script[*]@Q} script-$mpi/model.pt
END
    check_script script-$mpi
    echo "ok: a script under srun --mpi=$mpi gives the bits of torchrun on one host"
done
