"""Turns shipped code into a plain `train.py` with its data, and leaves its secrets out."""

from __future__ import annotations
import __future__

import ast
import inspect
import pickle
import pickletools
import shutil
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nblaunch.shipping.contents import CELL, Contents, local_modules
from nblaunch.shipping.syntax import compile_node

TRAIN = "train.py"

# Given a string and the name that it is assigned to, the variable to read it from if it is secret.
Hide = Callable[[str, str], str | None]

_START = """\
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path.insert(0, os.path.join(_here, "modules"))
"""
_RESTORE = """
from nblaunch.shipping import restore

# The names that the cell takes from earlier cells. Their source is in data/.
restore(os.path.join(_here, "data"))

"""
_RUN = """
from nblaunch.rank.main import main

sys.argv.insert(1, os.path.join(_here, "data"))
main()
"""


def write_standalone(code: Path, source: str, folder: Path, hide: Hide) -> None:
    """`source` is the function's own text, if a function was shipped."""
    contents, data = Contents.read(code), folder / "data"
    shutil.copytree(code, data, ignore=shutil.ignore_patterns("*.pickle", "__pycache__"))
    for name in (*contents.sources, CELL):
        text = _hidden_in_source((code / name).read_text(encoding="utf-8"), hide)
        (data / name).write_text(text, encoding="utf-8")
    for part in code.glob("*.pickle"):
        (data / part.name).write_bytes(_hidden_in_pickle(part, hide))
    for file in local_modules(code):
        root = max((r for r in contents.path if r in file.parents), key=lambda r: len(r.parts))
        copy = folder / "modules" / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    replace(contents, path_before=[], path_after=list(map(str, contents.path))).write(data)
    text = source if contents.function else (data / CELL).read_text(encoding="utf-8")
    (folder / TRAIN).write_text(_program(text, contents), encoding="utf-8")


def _program(text: str, contents: Contents) -> str:
    if contents.function or not _fits_a_script(text):
        what = "function and its arguments" if contents.function else "cell"
        shown = textwrap.indent(textwrap.dedent(text).rstrip(), "#     ", lambda _: True)
        return (
            f"# This runs the notebook's {what}, as saved in data/:\n#\n{shown}\n\n{_START}{_RUN}"
        )
    postponed = contents.future_flags & __future__.annotations.compiler_flag
    future = "from __future__ import annotations\n\n" if postponed else ""
    return f"{future}{_START}{_RESTORE}{text.rstrip()}\n"


def _fits_a_script(cell: str) -> bool:
    """Whether the cell can simply follow other lines in a file."""
    awaits = compile_node(ast.parse(cell), CELL).co_flags & inspect.CO_COROUTINE
    return not awaits and "from __future__" not in cell


def _hidden_in_source(text: str, hide: Hide) -> str:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        return text
    names = {}
    for node in nodes:
        if isinstance(node, ast.keyword):
            names[node.value] = node.arg or ""
        elif isinstance(node, ast.Assign):
            target = node.targets[0]
            key = target.slice if isinstance(target, ast.Subscript) else target
            names[node.value] = ast.unparse(key).strip("'")
    in_fstrings = {part for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values}
    for node in nodes:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            continue
        if node not in in_fstrings and (variable := hide(node.value, names.get(node, ""))):
            for quote in "'\"":
                literal = f"{quote}{node.value}{quote}"
                text = text.replace(literal, f'__import__("os").environ["{variable}"]')
    return text


def _hidden_in_pickle(path: Path, hide: Hide) -> bytes:
    """Each secret string becomes a call of `os.getenv`. Frames go, as their sizes would be off."""
    data, parts, copied, before = path.read_bytes(), [], 0, ""
    with path.open("rb") as file:
        for opcode, value, start in pickletools.genops(file):
            text = str(value) if "BINUNICODE" in opcode.name else ""
            # A global's name comes just before its value; a list of such names holds no secret.
            variable = text and hide(text, "" if text.isupper() and "_" in text else before)
            before = before if opcode.name in ("MEMOIZE", "FRAME") else text
            if variable or opcode.name == "FRAME":
                parts += [data[copied:start], _getenv(variable) if variable else b""]
                copied = file.tell()
    return b"".join([*parts, data[copied:]])


def _getenv(name: str) -> bytes:
    function = pickle.GLOBAL + b"os\ngetenv\n"
    return function + pickle.UNICODE + name.encode() + b"\n" + pickle.TUPLE1 + pickle.REDUCE
