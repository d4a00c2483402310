#!/bin/sh
# `make llama` copies this under the name of each program, which it then runs with the back end.
# LD_PRELOAD cannot hold a path with a space, so the library goes by its name.
here=$(dirname "$(readlink -f "$0")")
export LD_LIBRARY_PATH="$here${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export LD_PRELOAD="libggml-nibblas.so${LD_PRELOAD:+ $LD_PRELOAD}"
exec "$here/../build/bin/$(basename "$(readlink -f "$0")")" "$@"
