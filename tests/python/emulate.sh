#!/bin/sh
# Runs the package's GPU tests on the host emulator:
#   emulate.sh PYTHON build/sanitize [pytest's options]
set -eu
python=$1 tests=$(dirname "$0")/..
export NIBBLAS_EMULATOR="$2/tests/cuda/libemulated_library.so"
shift 2
# ASan has to come first in the process, and then needs to find C++'s exceptions.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
    exec "$python" -m pytest --capture=sys "$tests/python/test_cuda.py" "$tests/hf/test_hf_gpu.py" "$@"
