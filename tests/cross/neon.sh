#!/usr/bin/env bash
# Cross-builds Snug for 64-bit Arm and tests it under qemu-user: the NEON and i8mm kernels, and then
# the whole program against this machine's. Needs Debian, and `make test` to have run.
set -euo pipefail
cd "$(dirname "$0")/../.."

out=$PWD/build/arm64
root=$out/root
libraries=$root/usr/lib/aarch64-linux-gnu

# Arm's libraries are unpacked into the build folder, so the system's architectures stay as they are.
if [[ ! $root/complete -nt tests/cross/neon.sh ]]; then
    mkdir -p "$out"/apt/lists/partial "$out/packages"
    touch "$out/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$out/apt"
        -o "Dir::State=$out/apt" -o "Dir::State::status=$out/apt/status" -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update || true
    (cd "$out/packages" && "${apt[@]}" download libyajl-dev libpcre2-dev libutf8proc-dev nettle-dev \
        libcurl4-openssl-dev libedit-dev libmicrohttpd-dev libhwloc-dev)
    for package in "$out"/packages/*.deb; do
        dpkg-deb -x "$package" "$root"
    done
    rm -f "$libraries"/*.so # links to packages that are absent: the archives are used
    ln -sf libyajl_s.a "$libraries/libyajl.a"
    sed -i '/^Requires.private/d' "$libraries"/pkgconfig/*.pc
    touch "$root/complete"
fi

# Without a build type only the kernels are optimised, which saves most of the compiling.
PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$libraries/pkgconfig:$root/usr/share/pkgconfig \
    cmake -B "$out" --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DCMAKE_C_FLAGS="-isystem $root/usr/include -isystem $root/usr/include/aarch64-linux-gnu"
cmake --build "$out" --parallel "$(nproc)" --target snug

export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu SNUG_BEST_SET_ONLY=1
run_suite() {
    local program=$out/$(basename "$1" .c)
    aarch64-linux-gnu-gcc -std=c11 -O2 -D_GNU_SOURCE -ffp-contract=off -Iinclude -Isrc "$1" \
        "$out/libsnug.a" "$libraries/libutf8proc.a" -lm -pthread -o "$program"
    qemu-aarch64 -cpu neoverse-n1 "$program" | grep --label="$1" -H 'neon passed'
    case $1 in *_matmul.c | *_grouped.c | *_experts.c) # the sets differ only in matrix products
        qemu-aarch64 -cpu max,sve=off "$program" | grep --label="$1" -H 'i8mm passed' ;;
    esac
}
export out libraries
export -f run_suite
printf '%s\n' tests/backend/cpu/test_cpu_*.c |
    xargs -P "$(nproc)" -I SUITE bash -euo pipefail -c 'run_suite SUITE'
SNUG_ARM_PROGRAM=$out/snug "${PYTEST:-build/venv/bin/pytest}" tests/backend/cpu/test_other_cpus.py
