#!/usr/bin/env bash
# Kills zero_train with SIGKILL at random moments while it saves after every step, half of the times
# on one rank and half on two. After each kill the folder must verify, and the same command must go
# on from it. Each run must end with the bits and the log of one that was left alone.
# Usage: tests/durability/kill.sh [BUILD [KILLS [SEED]]], after tests/run.sh has built BUILD.
set -euo pipefail
cd "$(dirname "$0")/../.."

command -v pgrep >/dev/null || tools/packages.sh hosts
bin=$(realpath "${1:-build}")/bin
n_kills=${2:-200}
RANDOM=${3:-1}
n_steps=120
case_dir=tests/e2e/reference/gpt2-plain
work=$(mktemp -d)
job=
export OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=

fail() {
    echo "kill.sh: $1; the files are in $work" >&2
    exit 1
}

# A process and all that descend from it.
family_of() {
    local child
    echo "$1"
    for child in $(pgrep -P "$1"); do
        family_of "$child"
    done
}

is_running() {
    local state
    state=$(ps -o stat= -p "$1") && [[ $state != *Z* ]]
}

kill_job() {
    local family pid
    mapfile -t family < <(family_of "$job")
    # The ranks go first, so that they get no notice of their launcher's end.
    mapfile -t family < <(printf '%s\n' "${family[@]}" | tac)
    kill -9 "${family[@]}" 2>/dev/null || true
    status=0
    wait "$job" 2>/dev/null || status=$?
    job=
    for pid in "${family[@]}"; do
        while is_running "$pid"; do
            sleep 0.01
        done
    done
}
trap '[ -z "$job" ] || kill_job' EXIT

# Usage: start RANKS FOLDER. A killed Open MPI leaves its files behind, so they go into $work.
start() {
    : >"$work/log"
    TMPDIR=$work OMPI_MCA_btl_vader_backing_directory=$work \
        "$bin/zero_train" --model_name_or_path $case_dir/model --train_file $case_dir/train.jsonl \
        --output_dir "$2" --nproc "$1" --zero_stage 3 --bf16 --freeze 'transformer.wte.*' \
        --per_device_train_batch_size 2 --learning_rate 1e-3 --max_steps $n_steps \
        --logging_steps 1 --save_steps 1 --save_total_limit 2 --resume_from_checkpoint auto \
        >>"$work/log" 2>&1 &
    job=$!
}

finish() {
    start "$@"
    wait "$job" || { job= && fail "a run that was left alone failed"; }
    job=
}

# Prints the step that a resume takes, once every tag has verified.
verified_step() {
    local tags tag
    mapfile -t tags < <(compgen -G "$1/global_step*")
    if [ ${#tags[@]} -eq 0 ] && [ ! -e "$1/latest" ]; then
        echo 0
        return
    fi
    for tag in "$1" "${tags[@]}"; do
        "$bin/zero_ckpt" verify "$tag" >"$work/verify" 2>&1 || fail "$tag does not verify"
    done
    "$bin/zero_ckpt" inspect "$1" --json | sed -n 's/.*"step": *\([0-9]*\).*/\1/p' | head -n 1
}

log_of() {
    sed 's/, *"tokens_per_second":[^,}]*//' "$1/metrics.jsonl"
}

names_in() {
    find "$1" -mindepth 1 -maxdepth 1 ! -name 'global_step*' -printf '%f\n' | sort
}

check_end() {
    local last=global_step$n_steps file
    cmp "$1/model.safetensors" "$2/model.safetensors" || fail "the models differ"
    for file in "$1" "$2"; do
        # These checksums cover the masters, the moments and the frozen weights.
        sed -n '/"checksums"/,/]/p' "$file/$last/manifest.json" >"$file.checksums"
    done
    cmp "$1.checksums" "$2.checksums" || fail "the last tags differ"
    cmp <(log_of "$1") <(log_of "$2") || fail "the logs differ"
    [ "$(wc -l <"$2/metrics.jsonl")" -eq $n_steps ] || fail "the log does not have each step once"
    diff <(names_in "$1") <(names_in "$2") || fail "files were left behind"
    # Pruning spares the tag that a run resumed from.
    (($(compgen -G "$2/global_step*" | wc -l) <= 3)) || fail "old tags were left behind"
}

# Most kills come within 0.1 s of the first step, and one in eight as the program starts.
wait_for_a_moment() {
    if ((RANDOM % 8)); then
        while is_running "$job" && ! grep -q '^step ' "$work/log"; do
            sleep 0.002
        done
    fi
    sleep "$(printf '0.%04d' $((RANDOM % 1000)))"
}

n_done=0
n_in_save=0
n_runs=0
for ranks in 1 2; do
    whole=$work/whole-$ranks
    finish $ranks "$whole"
    goal=$((n_kills * ranks / 2))
    while ((n_done < goal)); do
        out=$work/out
        step=0
        while ((n_done < goal && step < n_steps)); do
            start $ranks "$out"
            wait_for_a_moment
            kill_job
            ((status == 0 || status == 137)) || fail "a restart ended with status $status"
            n_done=$((n_done + (status == 137)))
            if ((status == 137)) && compgen -G "$out/.global_step*" >/dev/null; then
                n_in_save=$((n_in_save + 1))
            fi
            before=$step
            step=$(verified_step "$out")
            ((step >= before)) || fail "the run went back from step $before to $step"
        done
        finish $ranks "$out"
        check_end "$whole" "$out"
        rm -r "$out"
        n_runs=$((n_runs + 1))
    done
done
rm -r "$work"
echo "$n_done kills, $n_in_save of them within a save; all $n_runs runs ended as if left alone"
