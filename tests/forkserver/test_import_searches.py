"""A job gives the same warm as cold, whatever packages its own folders hold."""

import contextlib
import os
import random
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest

import nblaunch
from nblaunch.forkserver.client import start_forkserver
from nblaunch.forkserver.import_searches import ImportSearches
from tests.cells import run_cell
from tests.shipping.generated_cells import generate
from tests.support import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs start warm on Linux only")

PLUG_IN = "[{}]\nname = module:function\n"


@pytest.mark.parametrize(
    ("file", "text", "matters"),
    [
        ("sought.py", "", True),
        ("sought/__init__.py", "", True),
        ("sought/part.py", "", True),
        ("sought.abi3.so", "", True),
        ("usercustomize.py", "", True),
        ("json.py", "", True),
        ("Sought_Too-1.0.dist-info/METADATA", "", True),
        ("other-1.0.dist-info/entry_points.txt", PLUG_IN.format("json.backends"), True),
        ("other.egg-info/entry_points.txt", PLUG_IN.format("console_scripts"), False),
        ("other.py", "", False),
        ("sought.txt", "", False),
        ("sought/run-1/output.log", "", False),
        ("json/part.py", "", False),
    ],
)
def test_a_folder_matters_if_it_has_what_an_import_looked_for(folder, file, text, matters):
    searches = ImportSearches()
    with searches.recording(), contextlib.suppress(metadata.PackageNotFoundError):
        find_spec("sought")
        metadata.version("sought-too")
    write(f"extra/{file}", text)
    assert any(searches.differences(folder / "extra", {"json"})) == matters


def test_a_package_on_pythonpath_is_available_to_transformers():
    def is_available():
        from transformers.utils import is_faiss_available

        return is_faiss_available()

    write("extra/faiss/__init__.py", "__version__ = '1.9'")
    write("extra/faiss-1.9.dist-info/METADATA", "Name: faiss\nVersion: 1.9")
    start_forkserver(os.environ, ["transformers"])
    assert nblaunch.launch(is_available).result() == bool(find_spec("faiss"))
    assert nblaunch.launch(is_available, env={"PYTHONPATH": "extra"}).result()


# torch looks for opt_einsum as it is imported, and nothing looks for the other.
PACKAGE = "__version__ = '3.4.0'"
LOOKS = """
import importlib.util
found = [torch.backends.opt_einsum.is_available(), bool(importlib.util.find_spec("unsought"))]
found, repr(seen)
"""


@pytest.mark.parametrize(
    ("name", "seed"), [("opt_einsum", 3), ("opt_einsum", 5), ("unsought", 1), ("unsought", 6)]
)
def test_generated_cells_give_the_same_warm_and_cold(name, seed, monkeypatch):
    choices, cells = random.Random(f"{name}{seed}"), generate(seed)
    write(f"extra/{name}{choices.choice(['.py', '/__init__.py'])}", PACKAGE)
    path = choices.choice(["extra", shutil.make_archive("extra", "zip", "extra")])
    monkeypatch.setenv("PYTHONPATH", os.path.abspath(path), prepend=os.pathsep)
    # All of it is launched, since the earlier cell may change settings of this process.
    source = cells.earlier + cells.launched + LOOKS
    run_cell("1", nproc=1)  # a forkserver that another test has outdated costs one cold start
    default, cold = (run_cell(source, nproc=1, cold=cold) for cold in (False, True))
    assert default.result() == cold.result()
    assert default.result()[0][name == "unsought"]
    if name == "unsought":
        assert default.status().start == "warm"
