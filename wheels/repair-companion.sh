#!/usr/bin/env bash
# Gives a companion its manylinux tag, and copies no library into it. Usage: repair-companion.sh WHEEL FOLDER
set -euo pipefail

auditwheel repair --exclude 'libllamavision-*' --exclude 'libcuda*' --exclude 'libcublas*' --exclude 'libvulkan*' -w "$2" "$1"
