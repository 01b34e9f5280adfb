#!/usr/bin/env bash
# Builds a wheel for Windows on Linux, into wheelhouse/. It needs Python, and micromamba to fetch Windows' packages.
#
#   wheels/windows/build.sh           the package
#   wheels/windows/build.sh vulkan    its Vulkan companion, which also needs glslc and a C++ compiler
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/windows

# Usage: fetch FOLDER PACKAGE...
fetch() {
  if [ ! -d "$work/$1/conda-meta" ]; then
    micromamba create --yes --quiet --platform win-64 --channel conda-forge --prefix "$work/$1" "${@:2}"
  fi
}

if [ "${1:-}" = vulkan ]; then
  fetch vulkan libvulkan-headers libvulkan-loader spirv-headers
  project=./wheels/vulkan tag=py3-none-win_amd64
  defines=(CMAKE_PREFIX_PATH="$work/vulkan/Library" Vulkan_LIBRARY="$work/vulkan/Library/lib/vulkan-1.lib")
else
  fetch python python=3.11
  rm -rf "$work/python/lib"  # it holds pip, laid out for Linux, and would hide the folder Lib from Wine
  project=. tag=cp310-abi3-win_amd64
  defines=(LLAMAVISION_WINDOWS_PYTHON="$work/python" LLAMAVISION_PORTABLE=ON)
fi

python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet ziglang==0.17.1
ZIG=$(echo "$work"/tools/lib/*/site-packages/ziglang/zig) \
  "$work/tools/bin/pip" wheel --no-deps --wheel-dir wheelhouse "$project" \
  --config-settings=wheel.tags=$tag --config-settings=build-dir="$work/$tag" \
  --config-settings=cmake.toolchain-file="$PWD/wheels/windows/toolchain.cmake" \
  "${defines[@]/#/--config-settings=cmake.define.}"
