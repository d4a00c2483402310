#!/usr/bin/env bash
# Runs every tier of both architectures. All must agree with the portable one, to the bit.
#
#     run.sh NATIVE_BUILD TIERS_FOLDER [SIMDE_HEADERS]
set -euo pipefail
native=$1 folder=$2 simde=${3:-}

# Unrolled and fully optimized, the kernels take minutes to compile.
quick="-O1 -DNIB_ROLLED"
[[ ${NIBBLAS_STRESS:-} ]] && arm_flags=-O3 || arm_flags=$quick

build() {
    cmake -S "$(dirname "$0")" -B "$folder/$1" -G Ninja --log-level=WARNING \
        -DCMAKE_BUILD_TYPE=Release "${@:2}"
    cmake --build "$folder/$1"
}

# Runs a command, whose output must be `$1`.
expect() {
    local output
    output=$("${@:2}")
    echo "${*:2}: ${output//$'\n'/, }"
    [[ $output == "$1" ]] || { echo "expected: $1" >&2; return 1; }
}

compare=$native/tests/tiers/compare_tiers
all=$("$compare" | grep digest)
few=$("$compare" 40 | grep digest)

build arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_EXE_LINKER_FLAGS=-static \
    -DCMAKE_C_FLAGS_RELEASE="$arm_flags"
arm=$folder/arm/compare_tiers
expect $'tiers: portable dotprod i8mm\n'"$all" qemu-aarch64 -cpu max "$arm"
expect $'tiers: portable dotprod\n'"$few" qemu-aarch64 -cpu neoverse-n1 "$arm" 40
expect $'tiers: portable\n'"$few" qemu-aarch64 -cpu cortex-a53 "$arm" 40

[[ $(uname -m) == x86_64 ]] || exit 0

# The shipped build, on a CPU without AVX2, and where the system does not save the wide registers.
expect $'tiers: portable\n'"$few" qemu-x86_64 -cpu qemu64 "$compare" 40
expect $'tiers: portable\n'"$few" qemu-x86_64 -cpu max,-xsave "$compare" 40
qemu-x86_64 -cpu qemu64 "$native/cli/nibblas" check --format mxfp4

if [[ $simde ]]; then
    build simulated -DNIBBLAS_SIMDE="$simde" -DCMAKE_C_FLAGS_RELEASE="$quick"
    expect $'tiers: portable avx2 avxvnni avx512\n'"$all" "$folder/simulated/compare_tiers"
    expect $'tiers: portable avx2 avxvnni avx512\n'"$all" env AS_INTEL=1 "$folder/simulated/compare_tiers"
fi
