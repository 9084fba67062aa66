"""Builds the ssh command that starts Python on a host, and explains ssh's errors."""

import re
import shlex
from collections.abc import Mapping, Sequence

from nblaunch.spec import secrets

NO_PYTHON = 127  # the exit status if the host has none of the Pythons
_OPTIONS = (
    "BatchMode=yes",  # nobody is there to answer a prompt
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    # What an alias does for a person's login, such as a tunnel or tmux, would break ours.
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
_RUN_FIRST_PYTHON = (
    'code=$1; shift; for python; do case $python in "~/"*) python=$HOME${python#?};; esac; '
    'command -v "$python" >/dev/null && exec "$python" -u -c "$code"; '
    f"done; exit {NO_PYTHON}"
)
# Settings and tokens of training libraries. The rest of an environment describes its machine.
_FORWARDED = re.compile(
    r"(?:NCCL|RCCL|GLOO|TORCH\w*?|PYTORCH|CUBLAS|CUDNN|NVTE|FI|UCX|OMP|MKL|ACCELERATE|DS|HF"
    r"|HUGGING_FACE|TRANSFORMERS|DATASETS|TOKENIZERS|WANDB|MLFLOW|COMET|NEPTUNE)_\w+"
    r"|CUDA_(?:LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS)|PYTHON(?:HASHSEED|WARNINGS)"
)
_LOCAL = ("WANDB_SERVICE", "WANDB__SERVICE")  # the address of the kernel's wandb process
_ADVICE = {
    "IDENTIFICATION HAS CHANGED": "Its host key has changed. Find out why before you trust it.",
    "Host key verification failed": "Run `ssh {host}` once in a terminal, and check its key.",
    "Permission denied": "A job cannot type a password. Install a key with `ssh-copy-id {host}`, "
    "or give the kernel an ssh agent.",
    "Could not resolve": "Check the spelling, or give it a HostName in ~/.ssh/config.",
    "": "Check that `ssh {host}` works from this machine.",
}


def command(host: str, pythons: Sequence[str], code: str) -> list[str]:
    """Returns a command that runs one line of code in the first of `pythons` that the host has.

    It works with any login shell.
    """
    options = [word for option in _OPTIONS for word in ("-o", option)]
    remote = shlex.join(["sh", "-c", _RUN_FIRST_PYTHON, "nblaunch", code, *pythons])
    return ["ssh", "-T", *options, "--", host, remote]


def forwarded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables to send to a host. Local paths are left out."""
    return {
        name: value
        for name, value in environ.items()
        if (
            _FORWARDED.fullmatch(name) and not name.startswith(_LOCAL) and not value.startswith("/")
        )
        or secrets.VARIABLE.fullmatch(name)
    }


def advice(host: str, stderr: str) -> str:
    """Returns the advice for the error that ssh printed."""
    return next(text for phrase, text in _ADVICE.items() if phrase in stderr).format(host=host)
