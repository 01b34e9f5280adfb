#!/usr/bin/env bash
# Takes a bare Debian to a real answer from the Windows wheel under Wine, and compares its speed with Linux's.
# Run it as root, with micromamba on PATH. With --tests it also runs the default tests under Wine.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/windows
python=wheels/windows/python.sh

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  ca-certificates g++ python3-dev python3-venv wine wine64 >/dev/null

echo "Building the wheel"
rm -f wheelhouse/llamavision-*-win_amd64.whl
wheels/windows/build.sh
wheel=$(echo wheelhouse/llamavision-*-win_amd64.whl)

echo "Installing it under Wine"
$python --base -m venv "$work/venv" </dev/null
"$work"/tools/bin/python -m ziglang cc -target x86_64-windows-gnu -shared wheels/windows/process_prng.c \
  -o "$work/wine/drive_c/windows/system32/bcryptprimitives.dll"
$python -m pip install --quiet --force-reinstall --no-deps "$wheel"
$python -m pip install --quiet --no-compile "$wheel$([ "${1:-}" != --tests ] || echo '[test]')"

# With -P, Python leaves the checkout out of its path, so the answer comes from the wheel alone.
$python -P -m llamavision doctor --check
answer=$($python -P -m llamavision ask examples/photos/cat.png "What animal is this?")
echo "$answer"
[ "${answer%$'\r'}" = "This is a cat." ]

echo "Building for Linux, to compare with"
python3 -m venv "$work/linux"
"$work/linux/bin/pip" install --quiet .
"$work/linux/bin/python" -m benchmarks windows

if [ "${1:-}" = --tests ]; then
  $python -m pytest -q -rs
fi
