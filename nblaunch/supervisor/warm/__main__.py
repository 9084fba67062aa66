"""`python -m nblaunch.supervisor.warm LISTENER PATH` detaches and becomes the warm helper."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nblaunch.supervisor.warm.forks import Become
from nblaunch.supervisor.warm.helper import serve


def main() -> None:
    if os.fork():
        os._exit(0)
    role: Callable[[], None] | None = partial(serve, int(sys.argv[1]), Path(sys.argv[2]))
    while role:
        try:
            role()
            role = None
        except Become as fork:
            role = fork.role


if __name__ == "__main__":
    main()
