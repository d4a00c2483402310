#!/usr/bin/env bash
# Installs a build, moves the result, and links against it in each way that a user might.
set -euo pipefail
build=$1
here=$(dirname "$(realpath "$0")")
examples=$here/../../../examples
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cmake --install "$build" --prefix "$work/staged"
mv staged prefix
prefix/bin/nibblas info

for project in "$examples" "$here/installed" "$here/cxx_only"; do
    cmake -S "$project" -B "$(basename "$project")" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix"
    cmake --build "$(basename "$project")"
done
"$here/examples.sh" examples
installed/shared
installed/static
cxx_only/shared
cxx_only/static

PKG_CONFIG_PATH=$(dirname "$(find "$work/prefix" -name nibblas.pc)")
export PKG_CONFIG_PATH
libdir=$(pkg-config --variable=libdir nibblas)

# Usage: link FOLDER "COMPILER FLAGS" [PKG-CONFIG FLAGS]
link() {
    mkdir "$1"
    for source in "$examples"/*.c "$here/installed/both_libraries.c"; do
        # shellcheck disable=SC2046,SC2086 # the flags are meant to split
        "${CC:-cc}" $2 "$source" -o "$1/$(basename "$source" .c)" \
            $(pkg-config "${@:3}" --cflags --libs nibblas-checkpoint) -pthread -lm
    done
    "$here/examples.sh" "$1"
    "$1/both_libraries"
    pkg-config --exists nibblas-cuda || return 0
    # shellcheck disable=SC2046,SC2086
    "${CC:-cc}" $2 "$here/../../cuda/without_device.c" -o "$1/cuda" \
        $(pkg-config "${@:3}" --cflags --libs nibblas-cuda)
    CUDA_VISIBLE_DEVICES=-1 "$1/cuda"
}
link shared "-Wl,-rpath,$libdir"
rm "$libdir"/*.so*
link static "" --static
