import gc
import linecache

from nblaunch.shipping.sources import cell_filenames


def test_the_cells_are_listed_while_a_finalizer_removes_entries(monkeypatch):
    """SQLAlchemy enters its generated code in the line cache, and has a finalizer remove it."""
    cache = {f"<{number}>": (0, None, [], "") for number in range(10_000)}
    monkeypatch.setattr(linecache, "cache", cache)
    gc.callbacks.append(lambda *_: cache.popitem())
    try:
        assert cell_filenames()[0] == "<0>"
    finally:
        gc.callbacks.pop()
