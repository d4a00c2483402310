#!/usr/bin/env bash
# Fuzzes each target, or those that are named, for some seconds of CPU time:
#   run.sh [SECONDS [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-180}
targets=("${@:2}")
((${#targets[@]})) || targets=(header index layers gguf conventions layouts)

scripts/install-packages.sh clang-19 libclang-rt-19-dev llvm-19 cmake ninja-build libjson-c-dev \
    libpcre2-dev
cmake --preset fuzz --log-level=WARNING
cmake --build --preset fuzz

# The readers' own string literals are the words that an input needs.
dictionary=build/fuzz/words.dict
grep -rohE '"[A-Za-z0-9_.:*+-]{2,40}"' src/{container,conventions,model} | sort -u >$dictionary

TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -r "$TMPDIR"' EXIT

for target in "${targets[@]}"; do
    folders=(build/fuzz/corpus/"$target")
    mkdir -p "${folders[0]}" build/fuzz/findings/"$target"
    for kept in fuzz/{seeds,findings}/"$target"; do
        [[ ! -d $kept ]] || folders+=("$kept")
    done
    # A target without seeds draws a few dozen choices from its input; the others read text.
    limits=(-len_control=0 -max_len=96)
    [[ ! -d fuzz/seeds/$target ]] || limits=(-max_len=4096 -dict="$dictionary")
    time prlimit --cpu="$seconds": build/fuzz/fuzz/fuzz_"$target" "${limits[@]}" \
        -timeout=600 -print_final_stats=1 \
        -artifact_prefix=build/fuzz/findings/"$target"/ "${folders[@]}"
done
