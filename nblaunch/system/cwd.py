"""The process's working folder, which may have been deleted under it."""

import os
from pathlib import Path

from nblaunch.errors import LaunchError


def current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise LaunchError(
            "The working folder has been deleted. Change to one that exists, by its full path: "
            "`%cd PATH` in a notebook, `os.chdir(PATH)` in Python, or `cd PATH` in a shell."
        ) from None


def absolute(path: Path) -> Path:
    """With `~` expanded. Only a relative path needs the working folder."""
    path = path.expanduser()
    return path if path.is_absolute() else current_folder() / path
