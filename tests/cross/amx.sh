#!/usr/bin/env bash
# Runs the tests of matrix products on the AMX set, with a software model in the place of the tiles.
# The rest of the set runs on real instructions. Needs `make test` to have run.
set -euo pipefail
cd "$(dirname "$0")/../.."

for feature in avx512_vnni avx512vbmi gfni; do
    if ! grep -qw $feature /proc/cpuinfo; then
        echo "Skipped the AMX emulation: this CPU lacks $feature."
        exit 0
    fi
done

out=build/amx
flags=(-std=c11 -O1 -D_GNU_SOURCE -ffp-contract=off -Iinclude -Isrc)
mkdir -p $out
cc "${flags[@]}" -mfma -mf16c -mavx512{f,bw,dq,vl,vnni,vbmi} -mgfni \
    -include tests/cross/amx_emulation.h -c src/backend/cpu/sets/avx512vbmi.c -o $out/kernels.o
for source in tests/backend/cpu/test_cpu_{matmul,experts}.c; do
    cc "${flags[@]}" -DEMULATED_SET=cpu_kernels_amx "$source" $out/kernels.o build/libsnug.a \
        -lutf8proc -lm -pthread -o $out/test
    $out/test | grep --label="$source" -H 'amx passed'
done
