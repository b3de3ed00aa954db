#!/usr/bin/env bash
# Runs the kernel tests on the AVX-512 sets with VNNI through SIMDe. `make test` has run those that
# this CPU has on real instructions, so they are skipped unless the argument is --all.
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! grep -qw avx2 /proc/cpuinfo; then
    echo "Skipped the AVX-512 emulation: it needs AVX2."
    exit 0
fi

out=build/avx512
flags=(-std=c11 -O1 -D_GNU_SOURCE -ffp-contract=off -Iinclude -Isrc)
mkdir -p $out

# Takes a set, the CPU's flag for it, and the suites to run.
emulate() {
    local name=$1 feature=$2 source
    shift 2
    if [[ $which != --all ]] && grep -qw "$feature" /proc/cpuinfo; then
        echo "Skipped the emulation of $name: this CPU runs it."
        return
    fi
    cc "${flags[@]}" -mavx2 -mfma -mf16c -Wno-psabi -DWITHOUT_TILES -include tests/cross/avx512_emulation.h \
        -c "src/backend/cpu/sets/$name.c" -o $out/kernels.o
    for source; do
        cc "${flags[@]}" -DEMULATED_SET="cpu_kernels_$name" "$source" $out/kernels.o \
            build/libsnug.a -lutf8proc -lm -pthread -o $out/test
        $out/test | grep --label="$source" -H "$name passed"
    done
}

which=${1:-}
emulate avx512 avx512_vnni tests/backend/cpu/test_cpu_*.c
emulate avx512vbmi avx512vbmi tests/backend/cpu/test_cpu_{matmul,grouped}.c
