"""A notebook in this process, and a rank in another, with no launcher between them."""

import itertools
import linecache
import os
import subprocess
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from nblaunch.shipping.packing import pack_cell
from nblaunch.shipping.results import load_result
from nblaunch.spec import variables

NUMBERS = itertools.count(1)


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.main = ModuleType("__main__")
        self.names = vars(self.main)

    def run(self, source):
        """Run a cell here, and enter it in the line cache as IPython does."""
        source, filename = dedent(source), f"<cell-{next(NUMBERS)}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "__main__", self.main)
            exec(compile(source, filename, "exec"), self.names)

    def new_code_folder(self):
        return self.folder / f"run-{next(NUMBERS)}" / "code"

    def pack(self, source, **options):
        code = self.new_code_folder()
        pack_cell(dedent(source), self.names, code, **options)
        return code

    def start(self, code, *argv):
        return subprocess.run(
            [sys.executable, "-m", "nblaunch.rank.main", code, *argv],
            env={**os.environ, variables.RUN: str(code.parent)},
            capture_output=True,
            text=True,
            timeout=400,
        )

    def result_of(self, code, *argv):
        rank = self.start(code, *argv)
        assert rank.returncode == 0, rank.stderr
        return load_result(code.parent / "results" / "rank-0", self.names)

    def launch(self, source, *argv, **options):
        return self.result_of(self.pack(source, **options), *argv)


@pytest.fixture
def notebook(tmp_path):
    return Notebook(tmp_path)


@pytest.fixture(scope="module")
def module_notebook(tmp_path_factory):
    return Notebook(tmp_path_factory.mktemp("notebook"))
