#!/usr/bin/env bash
# Installs the packages that are missing, on Debian and Ubuntu. Elsewhere it lists them.
# Usage: tools/packages.sh [build] [test] [python] [package] [bench] [fuzz] [hosts] [lint] [root]
#        [slurm]
set -euo pipefail

packages_for() {
    case $1 in
    build)
        echo gcc g++ make cmake pkg-config ca-certificates libcjson-dev libdeflate-dev libhdf5-dev \
            liburing-dev zlib1g-dev libopenmpi-dev openmpi-bin libdnnl-dev libpcre2-dev \
            libutf8proc-dev libcurl4-openssl-dev libssl-dev
        ;;
    test)
        echo libcmocka-dev libboost-context-dev
        # These run the AVX-512 and NEON kernels on any x86 CPU.
        if [ "$(uname -m)" = x86_64 ]; then
            echo libsimde-dev qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
        fi
        ;;
    python) echo python3 python3-venv ;;
    package) echo dpkg-dev file git python3 python3-venv ;;
    bench) echo fio ;;
    fuzz) echo clang libclang-rt-dev libomp-dev ;;
    hosts) echo iproute2 util-linux procps mount hostname ;;
    slurm) echo munge slurmctld slurmd slurm-client libpmix-dev ;;
    root) echo debootstrap util-linux mount ;;
    lint) echo ccache git clang-format clang-tidy libomp-dev shellcheck python3 python3-venv ;;
    *)
        echo "usage: tools/packages.sh [build] [test] [python] [package] [bench] [fuzz] [hosts]" \
            "[lint] [root] [slurm]" >&2
        return 2
        ;;
    esac
}

wanted=
for purpose in "${@:-build}"; do
    wanted+=" $(packages_for "$purpose" | xargs)"
done

if ! command -v apt-get >/dev/null; then
    echo "czero needs what Debian calls:$wanted" >&2
    echo "Install your system's equivalents if the build asks for them." >&2
    exit 0
fi

missing=()
for package in $wanted; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null || true)
    grep -qx installed <<<"$status" || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
        exit 1
    fi
    as_root=(sudo "${as_root[@]}")
fi
echo "Installing ${missing[*]}" >&2
# One source that cannot be reached must not stop what the others can give.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
