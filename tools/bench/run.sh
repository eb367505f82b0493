#!/usr/bin/env bash
# Installs the peers, builds czero, and measures both. The arguments are suite.py's; see --help.
# CZERO_BENCH_PYTHON may name an interpreter that has the peers already.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools/packages.sh build python bench
cmake -S . -B build -DCZ_TRAINER=ON --log-level=WARNING >&2
cmake --build build --parallel "$(nproc)" --target programs benchmarks >&2
python=${CZERO_BENCH_PYTHON:-}
if [ -z "$python" ]; then
    tests/python/setup.sh build/bench-venv
    python=build/bench-venv/bin/python
    "$python" -m pip install --quiet --disable-pip-version-check 'deepspeed==0.20.*' ninja >&2
fi
exec "$python" tools/bench/suite.py "$@"
