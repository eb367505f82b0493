#!/usr/bin/env bash
# Runs the tests of --nproc, among them signals and ranks that fail, under another Open MPI. One
# comes from `micromamba create -p PREFIX -c conda-forge 'openmpi>=5'`.
# Usage: tests/install/open_mpi.sh PREFIX BUILD_DIR [WHEEL]
# BUILD_DIR becomes a build against that MPI. The wheel's programs then take the same tests.
set -euo pipefail

source_dir=$(cd "$(dirname "$0")/../.." && pwd)
prefix=$(realpath "${1:?give the folder that has bin/mpirun}")
build=${2:?give a build folder}
"$source_dir/tools/packages.sh" build test python
"$prefix/bin/mpirun" --version

run_tests() {
    PATH=$prefix/bin:$PATH ctest --test-dir "$build" --output-on-failure \
        --tests-regex '^e2e/(container|preemption|runs)$'
}

OMPI_CC=cc cmake -S "$source_dir" -B "$build" -DCZ_TRAINER=ON -DCZ_CUDA=OFF --log-level=WARNING \
    -DMPI_C_COMPILER="$prefix/bin/mpicc" -DMPIEXEC_EXECUTABLE="$prefix/bin/mpirun"
cmake --build "$build" --parallel "$(nproc)" --target test_e2e_{container,preemption,runs}
run_tests

if [ $# -gt 2 ]; then
    unpacked=$(mktemp -d)
    trap 'rm -rf "$unpacked"' EXIT
    python3 -m zipfile --extract "$3" "$unpacked"
    chmod +x "$unpacked"/czero/_native/bin/*
    CZ_TEST_BIN_DIR=$unpacked/czero/_native/bin run_tests
fi
