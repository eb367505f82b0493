#!/usr/bin/env bash
# Checks C, C++ and CUDA files with clang-format and clang-tidy: those named, or else all that git
# tracks. clang-tidy sees a .cu file as the simulated GPU compiles it.
# Usage: tools/scripts/lint.sh BUILD_DIR [FILE...]
# With CZ_ANALYZE_SINCE=COMMIT, the slow static analyzer sees only what has changed since then.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${1:?usage: tools/scripts/lint.sh BUILD_DIR [FILE...]}
shift
files=("$@")
if [ ${#files[@]} -eq 0 ]; then
    mapfile -t files < <(git ls-files '*.c' '*.h' '*.cpp' '*.cu' '*.cuh')
fi

clang-format --dry-run --Werror "${files[@]}"

# Whether a source file has changed, or a file that it includes by name, or the checks.
is_changed() {
    local included
    [ -n "${CZ_ANALYZE_SINCE:-}" ] || return 0
    mapfile -t included < <(sed -n 's/^#include "\(.*\)"/\1/p' "$1")
    ! git diff --quiet "$CZ_ANALYZE_SINCE" -- "$1" "${included[@]}" .clang-tidy
}

analyzed=()
plain=()
templates=()
for file in "${files[@]}"; do
    # Kernels for another architecture are not in this build, so it has no flags for them.
    grep -qF "\"file\": \"$PWD/$file\"" "$build/compile_commands.json" || continue
    if [[ $file != *.c ]]; then
        templates+=("$file")
    elif is_changed "$file"; then
        analyzed+=("$file")
    else
        plain+=("$file")
    fi
done

# Runs clang-tidy, with the options given, on the files that standard input lists.
tidy() {
    xargs -r -n 4 -P "$(nproc)" clang-tidy --quiet -p "$build" "$@" >>"$build/tidy.log" 2>&1
}

echo "The analyzer sees ${#analyzed[@]} of $((${#analyzed[@]} + ${#plain[@]})) C files."
status=0
: >"$build/tidy.log"
tidy <<<"${analyzed[*]}" || status=1
tidy --checks='-clang-analyzer-*' <<<"${plain[*]}" || status=1
# The static analyzer takes minutes over templates, and sees leaks in std::function.
tidy --checks='-clang-analyzer-*' --header-filter='\.(h|cuh)$' <<<"${templates[*]}" || status=1
if [ $status != 0 ]; then
    grep -E 'error:' "$build/tidy.log" | sort -u >&2
    echo "clang-tidy found the above; $build/tidy.log has the paths that lead there" >&2
fi
exit $status
