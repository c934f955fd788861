#!/bin/bash
# Assembles a HIP compiler from conda-forge in the folder $1, for machines without ROCm.
set -euo pipefail
home=$1
[ -e "$home/hip/include" ] && exit
command -v micromamba >/dev/null || {
  echo "hipgrad: the rocm target needs ROCm's hipcc, or micromamba to fetch clang" >&2
  exit 1
}
micromamba create -qy -p "$home/clang" -c conda-forge clang-20 clang-tools=20 lld=20 \
  llvm-tools=20 rocm-device-libs=6.4.3 hip-runtime-amd=6.3.3
# That runtime comes without headers, and Triton's package has them.
micromamba create -qy -p "$home/triton" -c conda-forge --no-deps triton=3.4.0
mkdir -p "$home/hip"
ln -sfr "$(find "$home/triton/lib" -type d -path '*/backends/amd/include' -print -quit)" "$home/hip/include"
