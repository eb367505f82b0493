# shellcheck shell=bash
# Sourced by the scripts that train on two hosts, north and south. The hosts are namespaces
# (network, name and mounts) that end with the script, so the machine's network is not touched.
# The script's function `prepare`, if it has one, runs first. Then the script starts again on north,
# in a scratch folder that both hosts share but for unshared/. Its argument is the build folder.

root=$(cd "$(dirname "$0")/.." && pwd)
build=$(realpath "${1:-$root/build}")

if [ -z "${CZ_HOSTS_WORK:-}" ]; then
    "$root/tools/packages.sh" build hosts
    [ "$(type -t prepare)" != function ] || prepare
    CZ_HOSTS_WORK=$(mktemp -d)
    export CZ_HOSTS_WORK
    trap 'rm -rf "$CZ_HOSTS_WORK"' EXIT
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(--map-root-user)
    # As the first process of a PID namespace, the script takes all others along when it ends.
    unshare "${as_root[@]}" --net --uts --mount --pid --mount-proc --kill-child \
        "$0" "$build"
    exit
fi

cd "$CZ_HOSTS_WORK" || exit
PATH=$PATH:/usr/sbin:/sbin
export TMPDIR=$PWD OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES='' HF_HUB_OFFLINE=1

fail() {
    echo "FAILED: $*" >&2
    [ ! -f log ] || tail -n 20 log >&2
    exit 1
}

wait_until() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        [ $SECONDS -lt $deadline ] || fail "waited in vain for: $*"
        sleep 0.02
    done
}

has_steps() { [ -f "$1/metrics.jsonl" ] && [ "$(wc -l <"$1/metrics.jsonl")" -ge "$2" ]; }
on_south() { nsenter --target "$south" --net --uts --mount --wd="$PWD" "$@"; }
no_rank_is_left() { ! pgrep --exact --runstates R,S,D,T zero_train >/dev/null; }

# This process is the host "north", and a sleeping one holds "south".
hostname north
printf '127.0.0.1 localhost\n10.0.0.1 north\n10.0.0.2 south\n' >hosts
mount --bind hosts /etc/hosts
mkdir unshared
unshare --net --uts --mount bash -c \
    'hostname south && mount -t tmpfs none unshared && touch ready && exec sleep infinity' &
south=$!
wait_until test -f ready
ip link add wire type veth peer name wire netns "$south"
ip address add 10.0.0.1/24 dev wire
on_south ip address add 10.0.0.2/24 dev wire
for device in lo wire; do
    ip link set "$device" up
    on_south ip link set "$device" up
done

echo '{"model_type": "gpt2", "vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_head": 2,
       "n_layer": 2}' >tiny.json
seq --format 'The tide turns at %g.' 200 >tides.txt
train=("$build/bin/zero_train" --config_name tiny.json --train_file tides.txt
    --tokenizer_name "$root/tools/demo/small-model" --zero_stage 3 --bf16 --freeze '*.wpe.*'
    --per_device_train_batch_size 2 --learning_rate 1e-3 --lr_scheduler_type constant
    --logging_steps 1 --save_steps 1000000 --resume_from_checkpoint auto)

# Compares a finished run of $2 steps with the same on one host.
compare_with_one_host() {
    "${train[@]}" --nproc 4 --max_steps "$2" --output_dir "$1-one" >log 2>&1 || fail "one host"
    cmp "$1/model.safetensors" "$1-one/model.safetensors" || fail "the models differ"
    cmp <(cut -d, -f1-7 "$1/metrics.jsonl") <(cut -d, -f1-7 "$1-one/metrics.jsonl") ||
        fail "the metrics differ"
}
