"""Notebook code and values on their way to the ranks, and results on their way back."""

from __future__ import annotations

import os


def restore(folder: str | os.PathLike[str]) -> None:
    """Give `__main__` the notebook's names, so that a cell's text can follow in a plain script."""
    from nblaunch.shipping import restoring

    restoring.restore(folder)
