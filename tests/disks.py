"""Measures folders as `du` does, and runs commands on a read-only or a small disk."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest


def du(folder):
    files = (path.lstat() for path in (Path(folder), *Path(folder).rglob("*")))
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


def after_mounting(mounts, *command):
    """Runs a command in a mount namespace of its own, after `mount` with each list of words."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    lines = (shlex.join(["mount", *map(os.fspath, words)]) for words in mounts)
    script = " && ".join([*lines, 'exec "$@"'])
    return subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *command], capture_output=True, text=True
    )


def read_only(folder, *command):
    mounts = ["--bind", folder, folder], ["-o", "remount,bind,ro", folder]
    return after_mounting(mounts, *command)
