#!/usr/bin/env bash
# Runs the kernel tests on the AVX-512 set with VNNI through SIMDe, in the place of this CPU's best
# set. Where the CPU has VNNI, `make test` has already run both AVX-512 sets on real instructions.
set -euo pipefail
cd "$(dirname "$0")/../.."

if grep -qw avx512_vnni /proc/cpuinfo || ! grep -qw avx2 /proc/cpuinfo; then
    echo "Skipped the AVX-512 emulation: it is for x86 CPUs that have AVX2 and lack VNNI."
    exit 0
fi

best=$(grep -owm 1 avx512bw /proc/cpuinfo || echo avx2)
out=build/avx512
flags=(-std=c11 -O1 -D_GNU_SOURCE -ffp-contract=off -Iinclude -Isrc)
mkdir -p $out
cc "${flags[@]}" -mavx2 -mfma -mf16c -Wno-psabi -include tests/cross/avx512_emulation.h \
    -Dcpu_kernels_avx512="cpu_kernels_$best" -c src/backend/cpu/sets/avx512.c -o $out/kernels.o
for source in tests/backend/cpu/test_cpu_*.c; do
    cc "${flags[@]}" "$source" $out/kernels.o build/libsnug.a -lutf8proc -lm -pthread -o $out/test
    SNUG_BEST_SET_ONLY=1 $out/test | grep --label="$source" -H 'avx512 passed'
done
