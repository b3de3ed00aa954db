#!/usr/bin/env bash
# Runs the kernel tests on the AVX-512 set through SIMDe, in the place of the AVX2 set. Where the
# CPU has AVX-512 VNNI, `make test` has already run them on the real instructions.
set -euo pipefail
cd "$(dirname "$0")/../.."

if grep -qw avx512_vnni /proc/cpuinfo || ! grep -qw avx2 /proc/cpuinfo; then
    echo "Skipped the AVX-512 emulation: it is for x86 CPUs that have AVX2 alone."
    exit 0
fi

out=build/avx512
flags=(-std=c11 -O1 -D_GNU_SOURCE -ffp-contract=off -Iinclude -Isrc)
mkdir -p $out
cc "${flags[@]}" -mavx2 -mfma -mf16c -Wno-psabi -include tests/cross/avx512_emulation.h \
    -Dcpu_kernels_avx512=cpu_kernels_avx2 -c src/cpu/avx512/kernels.c -o $out/kernels.o
for source in tests/unit/test_cpu_*.c; do
    cc "${flags[@]}" "$source" $out/kernels.o build/libsnug.a -lutf8proc -lm -pthread -o $out/test
    SNUG_BEST_SET_ONLY=1 $out/test | grep --label="$source" -H 'avx512 passed'
done
