#!/usr/bin/env bash
# A shared library must export exactly what its headers declare, and no global symbol of a static
# one may lack the prefix.
set -euo pipefail
shared=$1 static=$2 headers=("${@:3}")

symbols() { nm --defined-only --extern-only --format=just-symbols "$@" | sort -u; }

diff <(grep -h '^NIB_API' "${headers[@]}" | grep -oP '\w+(?=\()' | sort) <(symbols --dynamic "$shared")
archived=$(symbols "$static")
if grep -v '^nib_' <<<"$archived"; then
    echo "$static defines the symbols above, which lack the prefix nib_"
    exit 1
fi
