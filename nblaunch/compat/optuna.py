"""The private part of Optuna that shipping uses. Importing this does not import Optuna."""

import sys
from typing import Any

from nblaunch.compat.private import private


def is_in_memory(study: Any) -> bool:
    """Whether a copy of the study has trials of its own, where other studies share a database."""
    storage = private(study, "_storage", "Sending an Optuna study")
    return isinstance(storage, sys.modules["optuna"].storages.InMemoryStorage)
