"""Generated jobs, and views that a test ticks by itself."""

import pytest

from nblaunch.views import view
from nblaunch.views.ticker import TICKER
from tests.views.generated import Generated


@pytest.fixture
def generate():
    made = []

    def generate(*args, **kwargs):
        made.append(Generated(*args, **kwargs))
        return made[-1]

    yield generate
    for job in made:
        if job.run.path.exists():
            job.end("stopped")


@pytest.fixture
def by_hand(monkeypatch):
    """No thread ticks a view, and each tick of the test's draws every part."""
    monkeypatch.setattr(TICKER, "add", lambda _: None)
    monkeypatch.setattr(view.Part, "due", property(lambda _: 0.0, lambda _, __: None))
