#!/bin/sh
# Python for 64-bit Arm under QEMU. `make test-arm` copies this into that Python's bin/.
# It names itself as the executable, so that child processes are emulated too.
root=$(dirname "$0")/..
exec "$root/../qemu/bin/qemu-execve-aarch64" -L "$root/aarch64-conda-linux-gnu/sysroot" \
    -cpu "${ARM_CPU:-cortex-a76}" -0 "$0" "$root/bin/python3.11" "$@"
