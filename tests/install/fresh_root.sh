#!/usr/bin/env bash
# Installs a wheel in a fresh Debian that has Python and nothing else of ours, trains and
# consolidates. Then it adds Open MPI, and does so on two ranks. It needs root, and takes minutes.
# Usage: [CZ_MIRROR=URL] tests/install/fresh_root.sh WHEEL [RELEASE]
set -euo pipefail

if [ $# -lt 1 ] || [ ! -f "$1" ] || [ "$(id -u)" != 0 ]; then
    echo "usage, as root: tests/install/fresh_root.sh WHEEL [RELEASE]" >&2
    exit 2
fi
source_dir=$(cd "$(dirname "$0")/../.." && pwd)
"$source_dir/tools/packages.sh" root
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

# Its mounts end with each command.
inside() {
    # shellcheck disable=SC2016 # The inner shell expands these.
    unshare --mount sh -ec '
        mount -t proc proc "$0/proc"
        mount -t sysfs -o ro sysfs "$0/sys"
        mount -t tmpfs tmpfs "$0/dev/shm"
        exec chroot "$0" env -i -C /job HOME=/root PATH=/venv/bin:/usr/bin:/usr/sbin "$@"
    ' "$root" "$@"
}

flags=(--deepspeed /venv/share/czero/configs/stage3.json --config_name small-model
    --train_file train.txt --freeze 'transformer.wte.*' --bf16 --max_seq_length 32 --max_steps 3)

# Takes the output folder, and more flags.
train_and_consolidate() {
    inside zero_train "${flags[@]}" --output_dir "$@"
    inside zero_to_fp32 "$1" "$1.safetensors" | grep '1 frozen.*step 3'
    inside zero_ckpt diff "$1" "$1.safetensors"
}

echo "-- a fresh root"
debootstrap --variant=minbase --include=python3,python3-venv "${2:-stable}" "$root" \
    ${CZ_MIRROR:+"$CZ_MIRROR"} | tail -n 1
mkdir "$root/job"
cp -r "$1" "$source_dir/tools/demo/"{small-model,train.txt} "$root/job"
inside python3 -m venv /venv
inside pip install --quiet --no-index "$(basename "$1")"
inside ldconfig -p >"$root/log"
if grep -E 'lib(mpi|gomp|hdf5|dnnl|curl|cjson|uring|cublas|nccl)' "$root/log"; then false; fi

echo "-- one rank, without MPI"
inside zero_plan "${flags[@]}" --output_dir one >/dev/null
train_and_consolidate one
inside python -c 'import czero; czero.convert_zero_checkpoint_to_fp32_state_dict("one", "pickled")'
ls "$root/job/pickled/pytorch_model.bin" >/dev/null

echo "-- two ranks, without MPI"
if inside zero_train "${flags[@]}" --output_dir two --nproc 2 2>"$root/log"; then false; fi
grep 'apt install openmpi-bin' "$root/log"

echo "-- two ranks, with the system's Open MPI"
inside apt-get update -qq
inside DEBIAN_FRONTEND=noninteractive apt-get install -qq -o Dpkg::Use-Pty=0 \
    --no-install-recommends openmpi-bin >/dev/null
inside mpirun --version | grep 'Open MPI'
train_and_consolidate two --nproc 2
echo "-- passed"
