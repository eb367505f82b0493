#!/usr/bin/env bash
# Checks C, C++ and CUDA files with clang-format and clang-tidy: those named, or else all that git
# tracks. clang-tidy sees a .cu file as the simulated GPU compiles it.
# Usage: tools/scripts/lint.sh BUILD_DIR [FILE...]
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${1:?usage: tools/scripts/lint.sh BUILD_DIR [FILE...]}
shift
files=("$@")
if [ ${#files[@]} -eq 0 ]; then
    mapfile -t files < <(git ls-files '*.c' '*.h' '*.cpp' '*.cu' '*.cuh')
fi

clang-format --dry-run --Werror "${files[@]}"

# Runs clang-tidy, with the options given, on the files whose names match a pattern. Kernels for
# another architecture are not in this build, so it has no flags for them.
tidy() {
    for file in "${files[@]}"; do
        [[ $file =~ $1 ]] || continue
        if grep -qF "\"file\": \"$PWD/$file\"" "$build/compile_commands.json"; then
            printf '%s\0' "$file"
        fi
    done | xargs -0 -r -n 4 -P "$(nproc)" clang-tidy --quiet -p "$build" "${@:2}"
}

status=0
tidy '\.c$' >"$build/tidy.log" 2>&1 || status=1
# The static analyzer takes minutes over templates, and sees leaks in std::function.
tidy '\.(cpp|cu)$' --checks='-clang-analyzer-*' --header-filter='\.(h|cuh)$' \
    >>"$build/tidy.log" 2>&1 || status=1
if [ $status != 0 ]; then
    grep -E 'error:' "$build/tidy.log" | sort -u >&2
    echo "clang-tidy found the above; $build/tidy.log has the paths that lead there" >&2
fi
exit $status
