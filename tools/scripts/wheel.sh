#!/usr/bin/env bash
# Builds a wheel that holds its libraries, on Debian or Ubuntu. It runs wherever glibc is as new as
# here. NVIDIA's driver, cuBLAS, NCCL and MPI must match the machine, so those are left to it.
# Usage: [CZ_CUDA=OFF] tools/scripts/wheel.sh DIR
set -euo pipefail

if [ $# != 1 ] || [[ $1 == -* ]]; then
    echo "usage: [CZ_CUDA=OFF] tools/scripts/wheel.sh DIR" >&2
    exit 2
fi
root=$(cd "$(dirname "$0")/../.." && pwd)
out=$(realpath -m "$1")
cuda=${CZ_CUDA:-ON}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    echo "wheel.sh: $*" >&2
    exit 1
}

install_tools() {
    command -v dpkg-query >/dev/null ||
        fail "the licences come from dpkg; run this on Debian or Ubuntu, or use \`pip wheel .\`"
    "$root/tools/packages.sh" build python
    python3 -m venv "$work/tools"
    export PATH=$work/tools/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
    pip install --quiet 'auditwheel>=6.4' patchelf 'wheel>=0.43'
}

build() {
    local defines="${SKBUILD_CMAKE_DEFINE:+$SKBUILD_CMAKE_DEFINE;}CZ_PORTABLE=ON;CZ_TRAINER=ON"
    SKBUILD_CMAKE_DEFINE="$defines;CZ_CUDA=$cuda" pip wheel "$root" --wheel-dir "$work/built"
    python3 -m zipfile --list "$work"/built/*.whl >"$work/files"
    if [ "$cuda" != OFF ] && ! grep -q libczero_cuda.so "$work/files"; then
        fail "the CUDA module was not built; put the nvcc of CUDA 12 or 13 on PATH, or set" \
            "CZ_CUDA=OFF for a wheel that serves only CPUs"
    fi
}

# cmake/portable.cmake has put libgomp in already.
bundle_libraries() {
    env -u LD_LIBRARY_PATH auditwheel repair --exclude 'libmpi.so*' --exclude libgomp.so.1 \
        --zip-compression-level 0 --wheel-dir "$work/repaired" "$work"/built/*.whl
    wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl
}

# Takes the unpacked wheel. auditwheel has put a hash into the name of each library.
add_licences() {
    local to library name package
    to=$(echo "$1"/*.dist-info)/licenses
    mkdir -p "$to"
    for library in "$1"/czero.libs/* libgomp.so.1; do
        name=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\././')
        package=$(dpkg-query --search "*/$(gcc -print-multiarch)/$name" | sed -n '1s/:.*//p') ||
            fail "$name is from no package, so its licence is unknown; build with the system's"
        cp "/usr/share/doc/$package/copyright" "$to/$package.txt"
        dpkg-query --show --showformat \
            "$name: $package.txt; source: apt-get source \${source:Package}=\${source:Version}\n" \
            "$package" >>"$to/LIBRARIES.txt"
    done
    cp -rL /usr/share/common-licenses "$to" # Those files refer to these.
    if [ "$cuda" != OFF ]; then
        echo "libczero_cuda.so holds NVIDIA's CUDA runtime, under the CUDA Toolkit's licence:" \
            "https://docs.nvidia.com/cuda/eula/" >>"$to/LIBRARIES.txt"
    fi
}

install_tools
build
bundle_libraries
add_licences "$work"/unpacked/*
mkdir -p "$out"
wheel pack --dest-dir "$out" "$work"/unpacked/*
