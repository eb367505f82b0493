#!/usr/bin/env bash
# Builds czero and packs a kit for a GPU machine that has no network and none of the build packages.
# That machine needs the same kind of CPU, a glibc as new as this one's, NVIDIA's driver, and cuBLAS
# and NCCL, which may be PyTorch's. There, unpack it and run czero/tests/gpu.sh or
# czero/tools/bench/race.sh.
# Usage: tools/bench/pack.sh FILE.tar.xz [BUILD_DIR]
set -euo pipefail
# shellcheck source=tests/gpu/builds.sh
. "$(dirname "$0")/../../tests/gpu/builds.sh"

if [ $# -lt 1 ] || [ $# -gt 2 ] || [[ $1 == -* ]]; then
    echo "usage: tools/bench/pack.sh FILE.tar.xz [BUILD_DIR]" >&2
    exit 2
fi
if is_kit; then
    echo "This is a kit already; pack one in a git checkout." >&2
    exit 1
fi
archive=$(realpath -m "$1")
build=$(realpath -m "${2:-$build}")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
kit=$stage/czero

# The tracked files as they are now, and no others: those could be anything, an earlier kit too.
copy_sources() {
    mkdir "$kit"
    git -C "$root" ls-files -z |
        tar -c -C "$root" --null --files-from - --ignore-failed-read | tar -x -C "$kit"
    mkdir "$kit/kit"
    cp "$root/tools/bench/kit_env.sh" "$kit/kit/env.sh"
}

copy_builds() {
    local to=$kit/build-gpu programs
    mkdir -p "$to"/{bench,bin,lib,tests,standalone/bin}
    cp -a "$build"/bin/zero_* "$to/bin"
    cp -a "$build"/lib/libczero*.so* "$to/lib"
    cp "$build/tests/test_e2e_gpu" "$to/tests"
    if [ -f "$build/bench/libkernel_times.so" ]; then
        cp "$build/bench/libkernel_times.so" "$to/bench"
    fi
    mapfile -t programs <"$build/standalone/tests.txt"
    (cd "$build/standalone/bin" && cp bench_gpu_kernels "${programs[@]}" "$to/standalone/bin")
    cp "$build/standalone/tests.txt" "$to/standalone"
    ln -s ../lib "$to/standalone/lib" # So those tests load the module that the programs do.
}

# Prints the paths of the libraries that these files link to, less glibc's.
libraries_of() {
    ldd "$@" | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
        grep -vE '/lib(c|m|dl|pthread|rt|resolv|util)\.so'
}

# Open MPI is plug-ins and help texts as well. They keep their paths, under kit/mpi.
copy_open_mpi() {
    local to=$kit/kit/mpi key plug_ins pmix
    for key in pkglibdir pkgdatadir; do
        mkdir -p "$to"
        cp -rL --parents "$(ompi_info --parsable --path $key | cut -d: -f3-)" "$to"
    done
    # Ranks of one machine need no network's drivers, no ssh and no OpenSHMEM.
    find "$to" -regextype egrep -name '*.so' \( -regex '.*_(ucx|uct|ofi|psm2?|openib|rsh)\.so' -o \
        -regex '.*/mca_(atomic|memheap|scoll|spml|sshmem)_[^/]*' \) -delete
    mapfile -t plug_ins < <(find "$to" -name 'mca_*.so')
    mkdir "$to/bin" "$to/lib"
    cp -L "$(command -v mpirun)" "$to/bin/mpirun"
    libraries_of "$to/bin/mpirun" "${plug_ins[@]}" | xargs -d '\n' cp -Lft "$kit/kit/lib"
    if pmix=$(libraries_of "${plug_ins[@]}" | grep /libpmix); then
        pmix=$(dirname "$(realpath "$pmix")")
        find "$pmix/pmix" "$(dirname "$pmix")/share/pmix" -maxdepth 0 \
            -exec cp -rL --parents {} "$to" \; 2>/dev/null || true
    fi
    # These must match the plug-ins, so they are used even where the machine has its own.
    find "$kit/kit/lib" -regextype egrep -regex '.*/lib(mpi|open-|mca_|pmix)[^/]*' \
        -exec mv -t "$to/lib" {} +
}

copy_libraries() {
    mkdir "$kit/kit/lib"
    libraries_of "$build"/{bin/zero_train,lib/libczero_mpi.so,tests/test_e2e_gpu} |
        grep -v /libczero | xargs -d '\n' cp -Lft "$kit/kit/lib"
    if [[ $(ompi_info --version 2>/dev/null) == "Open MPI v4."* ]]; then
        copy_open_mpi
    else
        echo "Only Open MPI 4 can be packed, so several ranks need this MPI on that machine." >&2
    fi
}

build_module_tests
configure_programs
build_programs test_e2e_gpu kernel_times
if [ ! -x "$build/tests/test_e2e_gpu" ]; then
    echo "The kit's tests need cmocka, which \`tools/packages.sh test\` installs." >&2
    exit 1
fi
copy_sources
copy_builds
copy_libraries
XZ_OPT='-1 -T0' tar -c --xz --file "$archive" -C "$stage" czero
du -h "$archive"
