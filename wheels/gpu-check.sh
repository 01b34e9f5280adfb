#!/usr/bin/env bash
# Builds for this machine's GPU, tests it and times it, with no network.
#
#   wheels/gpu-check.sh --fetch FOLDER    from a checkout, with a network: fills the folder
#   FOLDER/gpu-check.sh FOLDER            on the GPU's machine, which must have the same system and Python
#
# LLAMAVISION_BACKEND chooses the backend, DEVICE the device to time, and ROUNDS how often.
set -euo pipefail

tools=(pip scikit-build-core cffi cmake ninja pytest pytest-timeout psutil)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"

if [ "${1:?Name the folder}" = --fetch ]; then
  folder=${2:?Name the folder}
  pip install --quiet build
  python -m build --sdist --outdir "$folder" "$(dirname "$0")/.."
  pip download --quiet --dest "$folder" "$folder"/llamavision-*.tar.gz "${tools[@]}"
  cp "$0" "$folder"
  exit
fi

folder=$(cd "$1" && pwd)
if [ "$(uname)" = Darwin ]; then
  backend=metal
elif [ -e /etc/nv_tegra_release ] || command -v nvidia-smi >/dev/null; then
  backend=cuda
else
  backend=vulkan
fi
export LLAMAVISION_BACKEND=${LLAMAVISION_BACKEND:-$backend}
export PIP_NO_INDEX=1 PIP_FIND_LINKS=$folder HF_HUB_OFFLINE=1

tar -xzf "$folder"/llamavision-*.tar.gz -C "$work"
cd "$work"/llamavision-*/
echo "Building for $LLAMAVISION_BACKEND"
pip install --quiet --upgrade "${tools[@]}"
pip install --quiet --no-build-isolation .
echo "Built after $SECONDS s"

# Every step runs, so that one report holds all that is wrong.
status=0
llamavision doctor --check || status=1
python -m pytest -q -m gpu tests/packaging/test_gpu.py -k "not real_model" || status=1
python -m benchmarks gpu --folder "$work/models" --device "${DEVICE:-gpu}" --rounds "${ROUNDS:-5}" || status=1
echo "Finished after $SECONDS s, with status $status"
exit $status
