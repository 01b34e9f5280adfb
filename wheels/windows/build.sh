#!/usr/bin/env bash
# Builds the Windows wheel on Linux, into wheelhouse/. It needs Python, and micromamba to fetch Windows' Python.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/windows

if [ ! -e "$work/python/python.exe" ]; then
  micromamba create --yes --quiet --prefix "$work/python" --platform win-64 --channel conda-forge python=3.11
  rm -rf "$work/python/lib"  # it holds pip, laid out for Linux, and would hide the folder Lib from Wine
fi
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet ziglang==0.17.1

ZIG=$(echo "$work"/tools/lib/*/site-packages/ziglang/zig)
export ZIG _PYTHON_HOST_PLATFORM=win-amd64 LLAMAVISION_PORTABLE=ON
"$work/tools/bin/pip" wheel --no-deps --wheel-dir wheelhouse . \
  --config-settings cmake.toolchain-file=wheels/windows/toolchain.cmake \
  --config-settings cmake.define.LLAMAVISION_WINDOWS_PYTHON="$work/python"
