#!/usr/bin/env bash
# Builds the JetPack 6 companion into wheelhouse/, on an Orin or in NVIDIA's l4t-jetpack image.
set -euo pipefail
cd "$(dirname "$0")/../.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"
pip install --upgrade pip auditwheel patchelf
pip wheel --no-deps --wheel-dir "$work" ./wheels/jetpack6
wheels/repair-companion.sh "$work"/*.whl wheelhouse
