#!/usr/bin/env bash
# Runs Windows's own Python and wheels under Wine, on x86-64 Linux: tools/windows.sh FOLDER ARGUMENTS_OF_PYTHON...
#
# It needs wine, micromamba and GNU ld, and on its first call installs into FOLDER, with the torch in $TORCH.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
shift

if [ ! -e "$folder/.installed" ] || [ pyproject.toml -nt "$folder/.installed" ]; then
    micromamba create --quiet --yes --platform win-64 --prefix "$folder/python" --channel conda-forge python=3.11
    python3 -m venv "$folder/uv" && "$folder/uv/bin/pip" install --quiet uv # pip cannot resolve for another platform.
    "$folder/uv/bin/uv" pip install --quiet --python-platform x86_64-pc-windows-msvc --python-version 3.11 \
        --target "$folder/python/Lib/site-packages" --editable ".[dev]" "${TORCH:-torch}"
    # Wine 8 lacks the library from which Rust, and so safetensors, takes random bytes. This one forwards the call.
    echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" >"$folder/random.def"
    ld -m i386pep --shared --entry 0 --output "$folder/python/bcryptprimitives.dll" "$folder/random.def"
    touch "$folder/.installed"
fi

export WINEPREFIX="$folder/wine" WINEDEBUG=-all WINEPATH="Z:$folder/python/Library/bin"
# Wine's own C library lacks functions that numpy needs, and its C++ runtime spoils the heap when torch throws.
# Its services, and ffmpeg, find no other, and so fall back on those.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b"
export KMP_AFFINITY=disabled # Intel's OpenMP would ask for what Wine lacks.
unset PYTHONPATH PYTHONPYCACHEPREFIX
[ -d "$WINEPREFIX" ] || wine winecfg -v win10
wine "$folder/python/python.exe" "$@" </dev/null 2>&1 | cat # Python finds no console, and needs pipes.
