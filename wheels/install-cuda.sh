#!/usr/bin/env bash
# Installs what a companion needs of the CUDA toolkit in a manylinux_2_28 image. Usage: install-cuda.sh 13.0
set -euo pipefail

version=${1/./-}
machine=$(uname -m)
dnf config-manager --add-repo "https://developer.download.nvidia.com/compute/cuda/repos/rhel8/${machine/aarch64/sbsa}/cuda-rhel8.repo"
dnf install -y {cuda-nvcc,cuda-cudart-devel,cuda-driver-devel,cuda-nvml-devel,libcublas-devel}-"$version"
