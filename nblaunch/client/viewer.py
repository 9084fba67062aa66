"""How the client shows subjects. The views lie above it, and so they install themselves here."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nblaunch.client.submission import Submission
from nblaunch.errors import LaunchError
from nblaunch.spec.secrets import Masker
from nblaunch.store.batch_search import BatchSearch
from nblaunch.system.waiting import wait_until

OnProgress = Callable[[BatchSearch], None]


class Viewer:
    """What there is without the views, as for the `nblaunch` command."""

    def display(self, subject: Any) -> None:
        print(repr(subject))

    def follow(self, job: Any) -> None:
        """Show a job while it is waited for."""

    def waiting(self) -> AbstractContextManager[Callable[[], None]]:
        """For the time of a wait. It gives a function that lets the views answer their users."""
        return nullcontext(lambda: None)

    def searching(self) -> AbstractContextManager[OnProgress]:
        """For the time of a search for a batch size. It gives a function that shows its state."""
        shown: set[str] = set()

        def print_new(search: BatchSearch) -> None:
            for line in search.lines():
                if line not in shown:
                    shown.add(line)
                    print(f"nblaunch: {Masker()(line)}", file=sys.stderr)

        return nullcontext(print_new)

    def panel(self, submission: Submission) -> Any:
        raise LaunchError("The panel needs the views. Use nblaunch.launch() or nblaunch.panel().")


current = Viewer()


def wait_with_views(condition: Callable[[], object], timeout: float | None = None) -> bool:
    """As `wait_until`, but the views' controls go on working."""

    def answer_and_check() -> object:
        answer()
        return condition()

    with current.waiting() as answer:
        return wait_until(answer_and_check, timeout)


def in_ipython() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


class Viewable:
    def _ipython_display_(self) -> None:
        current.display(self)
