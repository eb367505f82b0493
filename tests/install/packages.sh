#!/usr/bin/env bash
# Installs czero into scratch folders, and runs the README's job with each, outside the checkout.
# Usage: tests/install/packages.sh BUILD_DIR [cmake] [deb] [wheel] [git]
# The first two take what BUILD_DIR has built. The wheel keeps its own build there, and has the CUDA
# module only with CZ_CUDA=ON. `git` compiles the last commit anew, so it is left out by default.
set -euo pipefail

source_dir=$(cd "$(dirname "$0")/../.." && pwd)
build=$(realpath "${1:?give a build folder}")
ways=("${@:2}")
[ ${#ways[@]} -gt 0 ] || ways=(cmake deb wheel)
"$source_dir/tools/packages.sh" package

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset CZERO_LIBRARY PYTHONPATH LD_LIBRARY_PATH
export SKBUILD_CMAKE_DEFINE="CZ_TRAINER=ON;CZ_CUDA=${CZ_CUDA:-OFF}"
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

run_job() {
    local prefix=$1
    cp -r "$source_dir/tools/demo/"{small-model,train.txt} .
    local flags=(--nproc 2 --deepspeed "$prefix/share/czero/configs/stage3.json"
        --config_name small-model --train_file train.txt --freeze 'transformer.wte.*' --bf16
        --max_seq_length 32 --per_device_train_batch_size 2 --max_steps 3 --output_dir out
        --device cpu)
    "$prefix/bin/zero_plan" "${flags[@]}" >/dev/null
    "$prefix/bin/zero_train" "${flags[@]}" >log 2>&1 || { cat log && false; }
    "$prefix/bin/zero_to_fp32" out model.safetensors | grep '1 frozen.*step 3'
    "$prefix/bin/zero_ckpt" diff out model.safetensors
}

check_c() {
    local prefix=$1 flags
    run_job "$prefix"
    cp -r "$source_dir/examples" .
    cmake -S examples -B example -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
    cmake --build example >/dev/null
    example/fit_curve curve | grep '^step 400: loss 0\.000'
    read -ra flags < <(pkg-config --cflags --libs "$(find "$prefix" -name czero.pc)")
    cc examples/fit_curve.c "${flags[@]}" -lczero_mpi -lm -o by_pkg_config
}

check_python() {
    python3 -m venv venv
    venv/bin/pip install "$1"
    run_job "$PWD/venv"
    # `czero run` holds also where PYTHONPATH is replaced, and nowhere else.
    local probe='import deepspeed, importlib.metadata as m; print(m.metadata("deepspeed"))'
    venv/bin/czero run env PYTHONPATH=. venv/bin/python -c "$probe" | grep '^Summary: czero'
    venv/bin/czero run deepspeed --help | grep "^czero's launcher"
    venv/bin/python -c 'import importlib.util; assert not importlib.util.find_spec("deepspeed")'
    venv/bin/python - <<'PROGRAM'
import czero, czero._ffi._c
with czero.Checkpoint("out") as checkpoint:
    name = "transformer.wte.weight"
    values = bytearray(checkpoint.tensors[name].nbytes)
    checkpoint.read_into({name: values})
assert any(values) and values in open("model.safetensors", "rb").read()
czero.convert_zero_checkpoint_to_fp32_state_dict("out", "converted")
czero._ffi._c.mpi()
PROGRAM
    ls venv/lib/python*/site-packages/czero/py.typed converted/pytorch_model.bin >/dev/null
    if [ "${CZ_CUDA:-OFF}" = ON ]; then
        ls venv/lib/python*/site-packages/czero/_native/lib/libczero_cuda.so
    fi
}

try_cmake() {
    cmake --install "$build" --prefix prefix >/dev/null
    check_c "$PWD/prefix"
}

try_deb() {
    cpack --config "$build/CPackConfig.cmake" -B . >log 2>&1 || { cat log && false; }
    dpkg-deb --field czero_*.deb Depends | tee depends
    grep -q 'openmpi-bin.*libhdf5' depends
    if grep -Eqi 'cuda|cublas|nccl|czero' depends; then false; fi
    for package in *.deb; do
        dpkg-deb --extract "$package" root
    done
    check_c "$PWD/root/usr"
}

try_wheel() {
    python3 -m venv builder
    SKBUILD_BUILD_DIR=$build/wheel builder/bin/pip wheel "$source_dir" --wheel-dir .
    check_python czero-*-py3-none-linux_*.whl
}

try_git() {
    check_python "git+file://$source_dir@$(git -C "$source_dir" rev-parse HEAD)"
}

for way in "${ways[@]}"; do
    echo "-- $way"
    mkdir "$work/$way"
    cd "$work/$way"
    "try_$way"
done
