#!/usr/bin/env bash
# Tests all of czero that uses a GPU, on this machine's, and lists what it had to skip. It installs
# and downloads nothing. The module's tests need only CMake, GCC or Clang with OpenMP, and the CUDA
# Toolkit. The reference runs need the packages of the full build, and the front end's tests also
# PyTorch with CUDA, transformers and pytest. In a kit from tools/bench/pack.sh, nothing is built.
# Usage: tests/gpu.sh [--small] [BUILD_DIR]
#   --small  measures bandwidth at a tiny size, for the simulator that CZ_CUDA_MODULE names
# CZERO_TEST_PYTHON may name the interpreter that has PyTorch.
set -euo pipefail
# shellcheck source=tests/gpu/builds.sh
. "$(dirname "$0")/gpu/builds.sh"

numel=$((1 << 27))
if [ "${1:-}" = --small ]; then
    numel=$((1 << 17))
    shift
fi
if [ $# -gt 1 ] || [[ ${1:-} == -* ]]; then
    echo "usage: tests/gpu.sh [--small] [BUILD_DIR]" >&2
    exit 2
fi
build=$(realpath -m "${1:-$build}")
python=${CZERO_TEST_PYTHON:-python3}
if [ -n "${CZ_CUDA_MODULE:-}" ]; then
    CZ_CUDA_MODULE=$(realpath "$CZ_CUDA_MODULE")
    echo "Using the module $CZ_CUDA_MODULE, since CZ_CUDA_MODULE names it."
fi
log=$(mktemp)
trap 'rm -f "$log"' EXIT
failures=()
skips=()

heading() {
    printf '\n== %s\n' "$*"
}

measure_bandwidth() {
    heading "Kernel bandwidth"
    "$build/standalone/bin/bench_gpu_kernels" $numel || {
        [ $? != 2 ] || exit 1 # There is no GPU.
        failures+=("the kernels' benchmark")
    }
}

test_module() {
    heading "Kernels, cuBLAS, NCCL and offload"
    local programs program name
    mapfile -t programs <"$build/standalone/tests.txt"
    [ ${#programs[@]} -gt 0 ] || failures+=("the module's tests, of which none were found")
    for program in "${programs[@]}"; do
        # Some tests run ranks as threads, and loading a kernel late could wait for a collective.
        if CUDA_MODULE_LOADING=EAGER timeout --verbose --foreground 600 \
            "$build/standalone/bin/$program" >"$log" 2>&1; then
            echo "passed  $program"
        else
            cat "$log"
            echo "FAILED  $program"
            failures+=("$program")
        fi
        while read -r _ name; do
            skips+=("$name in $program: needs more GPUs, a newer one, or NCCL")
        done < <(grep '^SKIPPED' "$log")
    done
}

test_reference_runs() {
    heading "Training against the reference runs"
    local program=$build/tests/test_e2e_gpu count reason
    if [ ! -x "$program" ]; then
        skips+=("the reference runs: need cmocka, which \`tools/packages.sh test\` installs")
        return
    fi
    CZ_TEST_SOURCE_DIR=$root CZ_TEST_BIN_DIR=$build/bin "$program" 2>&1 | tee "$log" ||
        failures+=("the reference runs")
    while read -r count reason; do
        skips+=("$count of the reference runs: each $reason")
    done < <(sed -n 's/^skipped: //p' "$log" | sort | uniq -c)
}

# Prints why the front end's tests cannot run, if they cannot.
front_end_obstacle() {
    local package
    for package in torch transformers pytest; do
        if ! "$python" -c "import $package" 2>/dev/null; then
            echo "$python cannot import $package; CZERO_TEST_PYTHON may name another interpreter"
            return
        fi
    done
    if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
        echo "the PyTorch of $python sees no GPU"
    elif [ -n "${CZ_CUDA_MODULE:-}" ]; then
        echo "CZ_CUDA_MODULE is set, and PyTorch cannot use a simulated GPU's memory"
    fi
}

test_front_end() {
    heading "The PyTorch front end against plain PyTorch"
    local obstacle
    obstacle=$(front_end_obstacle)
    if [ -n "$obstacle" ]; then
        echo "Skipped."
        skips+=("the front end: $obstacle")
        return
    fi
    CZERO_LIBRARY=$build/lib/libczero.so PYTHONPATH=$root/python${PYTHONPATH:+:$PYTHONPATH} \
        "$python" -m pytest --verbose --tb=short -p no:cacheprovider \
        "$root/tests/python/engine/test_gpu.py" || failures+=("the front end")
}

build_module_tests
measure_bandwidth
test_module
if ! configure_programs; then
    remedy="\`tools/packages.sh build test\` installs"
    skips+=("the reference runs and the front end: need the packages that $remedy")
elif build_programs test_e2e_gpu; then
    test_reference_runs
    test_front_end
else
    failures+=("building the programs")
fi

heading "Result"
[ ${#skips[@]} -eq 0 ] || printf 'Skipped %s\n' "${skips[@]}"
if [ ${#failures[@]} -gt 0 ]; then
    printf 'FAILED: %s\n' "${failures[@]}"
    exit 1
fi
echo "All that ran has passed."
