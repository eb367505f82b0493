#!/usr/bin/env bash
# Runs the Python tests on the oldest PyTorch and transformers that czero accepts, on PyTorch 2.11,
# and on the newest, which are those of requirements.txt. Each set takes 5 GiB in the user's cache.
# Usage: tests/python/versions.sh [BUILD_DIR [oldest] [2.11] [newest]]
set -euo pipefail
cd "$(dirname "$0")/../.."

build=$(realpath "${1:-build}")
sets=("${@:2}")
[ ${#sets[@]} -gt 0 ] || sets=(oldest 2.11 newest)

oldest() {
    sed --quiet "s/^OLDEST = .*\"$1\": \"\([0-9.]*\)\".*/$1==\1.0/p" python/czero/_versions.py
}

tools/packages.sh python
failed=()
for set in "${sets[@]}"; do
    venv=$build/torch-$set-venv
    case $set in
    oldest) pins=("$(oldest torch)" "$(oldest transformers)") ;;
    2.11) pins=('torch==2.11.*' 'transformers==5.17.*') ;;
    newest) pins=() venv=$build/python-venv ;;
    *)
        echo "There is no set \"$set\"; choose oldest, 2.11 or newest." >&2
        exit 2
        ;;
    esac
    echo "== $set: ${pins[*]:-requirements.txt}"
    tests/python/setup.sh "$venv" "${pins[@]}"
    CZERO_TEST_PYTHON=$venv/bin/python tests/run.sh --python "$build" || failed+=("$set")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "FAILED: ${failed[*]}" >&2
    exit 1
fi
