#!/usr/bin/env bash
# Makes a virtual environment with what the Python tests need, from the index that pip uses. It is
# large, so all builds share one in the user's cache folder, to which LINK then leads.
# A PIN, such as torch==2.6.0, replaces that package's line of requirements.txt.
# Usage: tests/python/setup.sh LINK [PIN...]
set -euo pipefail

requirements=$(mktemp)
trap 'rm -f "$requirements"' EXIT
cp "$(dirname "$0")/requirements.txt" "$requirements"
for pin in "${@:2}"; do
    sed --in-place "s/^${pin%%[=<>]*}==.*/$pin/" "$requirements"
done
if cmp --silent "$requirements" "$1/requirements.txt"; then
    exit 0
fi
version=$(sha256sum <"$requirements" | cut -c 1-12)
venv=${XDG_CACHE_HOME:-$HOME/.cache}/czero/$(basename "$1")-$version
mkdir -p "$venv" "$(dirname "$1")"
rm -rf "$1"
ln -s "$venv" "$1"
if cmp --silent "$requirements" "$venv/requirements.txt"; then
    exit 0
fi
if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "The Python tests need Python 3.11 or later; put one on PATH as python3." >&2
    exit 1
fi
echo "Installing PyTorch and the rest into $venv" >&2
python3 -m venv "$venv"

# PyTorch links to several GiB of NVIDIA's libraries, which uv unpacks much sooner than pip. It does
# not read pip's settings.
"$venv/bin/pip" install --quiet --disable-pip-version-check 'uv<1'
index=${PIP_INDEX_URL:-$("$venv/bin/pip" config get global.index-url 2>/dev/null || true)}
certificates=${PIP_CERT:-$("$venv/bin/pip" config get global.cert 2>/dev/null || true)}
[ -z "$index" ] || export UV_DEFAULT_INDEX=$index
[ -z "$certificates" ] || export SSL_CERT_FILE=$certificates

# Triton is another GiB, and of no use without a GPU.
: >"$venv/unwanted.txt"
command -v nvidia-smi >/dev/null || echo triton >"$venv/unwanted.txt"
"$venv/bin/uv" pip install --quiet --no-cache --python "$venv/bin/python" \
    --requirements "$requirements" --excludes "$venv/unwanted.txt"
cp "$requirements" "$venv/requirements.txt"
