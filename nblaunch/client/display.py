"""The client's only way up to the views, which are loaded when something is first shown."""

from __future__ import annotations

import sys
from types import ModuleType


def views() -> ModuleType:
    from nblaunch import views

    return views


def in_ipython() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


class Viewable:
    def _ipython_display_(self) -> None:
        views().display(self)
