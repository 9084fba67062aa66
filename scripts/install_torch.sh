#!/usr/bin/env bash
# Installs torch for the given Python, and spares a machine with no GPU the CUDA build's gigabytes.
set -euo pipefail
python=$1
version=2.13.0
install() { "$python" -m pip install --quiet "$@"; }

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "nblaunch needs Python 3.10 or later.")'
if "$python" -c 'import torch' 2>/dev/null; then
    exit 0
fi
echo "Installing torch $version..."
if [[ $(uname) != Linux ]] || nvidia-smi >/dev/null 2>&1; then
    install "torch==$version"
elif ! install "torch==$version+cpu" 2>/dev/null &&
    ! install --retries 1 "torch==$version" --index-url https://download.pytorch.org/whl/cpu; then
    echo "No CPU build of torch could be reached. Installing the default build, which is larger."
    install "torch==$version"
fi
