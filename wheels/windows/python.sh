#!/usr/bin/env bash
# Runs Windows' Python under Wine, in the virtual environment that check.sh makes. Usage: python.sh -m pytest
# With --base first, it runs the Python that the environment is made from.
set -euo pipefail
work=$(cd "$(dirname "$0")/../.." && pwd)/build/windows
python=$work/venv/Scripts/python.exe
if [ "${1:-}" = --base ]; then
  python=$work/python/python.exe
  shift
fi

export WINEPREFIX=$work/wine WINEDEBUG=-all WINEPATH="$work/python;$work/python/Library/bin"
# numpy needs Windows' own C library, and not Wine's. Wine's .NET and browser are left out.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
# Wine reads Linux's file names by the locale. A socket on Windows refuses a timeout of many days.
export LC_ALL=C.UTF-8 HF_HUB_ETAG_TIMEOUT=300
# Wine says that it has made a symbolic link, and makes none. Windows says that it cannot, and the hub then copies.
export HF_HUB_DISABLE_SYMLINKS=1

# Under Wine, Python cannot start if its output is a file that was opened for appending, so it gets pipes.
/usr/lib/wine/wine64 "$python" "$@" 2> >(cat >&2) | cat
