"""Turns shipped code into a plain `train.py` with its data, and leaves its secrets out."""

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

from nblaunch.shipping.contents import CELL, CodeManifest
from nblaunch.shipping.syntax import compile_node, parse_statements
from nblaunch.spec.secrets import Masker

TRAIN, MODULES = "train.py", Path("modules")

# Takes a string and the name that it is assigned to. If the string is a secret, returns the
# environment variable to read it from.
SecretVariable = Callable[[str, str], str | None]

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


def write_standalone(
    code: Path, source: str, folder: Path, variable_for: SecretVariable, mask: Masker, inline: bool
) -> None:
    """Exports the code folder `code` to `folder`. `source` is the text of a shipped function.

    Without `inline` a cell runs from data/, where a rank can give its variables new values.
    """
    manifest, data = CodeManifest.read(code), folder / "data"
    shutil.copytree(code, data, ignore=shutil.ignore_patterns("*.pickle", "__pycache__"))
    for name in (*manifest.sources, CELL):
        text = source_without_secrets((code / name).read_text(encoding="utf-8"), variable_for, mask)
        (data / name).write_text(text, encoding="utf-8")
    for part in code.glob("*.pickle"):
        (data / part.name).write_bytes(_pickle_without_secrets(part, variable_for))
    replace(manifest, path_before=[], path_after=list(map(str, manifest.path))).write(data)
    text = source if manifest.function else (data / CELL).read_text(encoding="utf-8")
    (folder / TRAIN).write_text(_script_text(text, manifest, inline), encoding="utf-8")


def _script_text(text: str, manifest: CodeManifest, inline: bool) -> str:
    if manifest.function or not inline or not _fits_a_script(text):
        what = "function and its arguments" if manifest.function else "cell"
        shown = textwrap.indent(textwrap.dedent(text).rstrip(), "#     ", lambda _: True)
        return (
            f"# This runs the notebook's {what}, as saved in data/:\n#\n{shown}\n\n{_START}{_RUN}"
        )
    postponed = manifest.future_flags & __future__.annotations.compiler_flag
    future = "from __future__ import annotations\n\n" if postponed else ""
    return f"{future}{_START}{_RESTORE}{text.rstrip()}\n"


def _fits_a_script(cell: str) -> bool:
    """Whether the cell can simply follow other lines in a file."""
    awaits = compile_node(ast.parse(cell), CELL).co_flags & inspect.CO_COROUTINE
    return not awaits and "from __future__" not in cell


def source_without_secrets(text: str, variable_for: SecretVariable, mask: Masker) -> str:
    """Replaces each secret string by a look-up of its environment variable.

    A secret that is no string of its own, as in a comment or an f-string, is masked.
    """
    bom = "\ufeff" if text.startswith("\ufeff") else ""
    nodes = list(ast.walk(ast.Module(parse_statements(text.removeprefix(bom)) or [], [])))
    names = _names_of_values(nodes)
    in_fstrings = {part for n in nodes if isinstance(n, ast.JoinedStr) for part in ast.walk(n)}
    strings = {
        node: node.value
        for node in nodes
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and node not in in_fstrings
    }
    variables = {
        value: variable
        for node, value in strings.items()
        if (variable := variable_for(value, names.get(node, "")))
    }
    lines = text.removeprefix(bom).encode(errors="surrogateescape").splitlines(keepends=True)
    for node in sorted(strings, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if variable := variables.get(strings[node]):
            first, end = node.lineno - 1, node.end_lineno or node.lineno
            lookup = f'__import__("os").environ["{variable}"]'.encode()
            rest = lines[end - 1][node.end_col_offset :]
            lines[first:end] = [lines[first][: node.col_offset] + lookup + rest]
    return mask.certain(bom + b"".join(lines).decode(errors="surrogateescape"))


def _names_of_values(nodes: list[ast.AST]) -> dict[ast.AST, str]:
    """The variable, keyword or key that each value is given to."""
    names: dict[ast.AST, str] = {}
    for node in nodes:
        if isinstance(node, ast.keyword):
            names[node.value] = node.arg or ""
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            names |= {value: ast.unparse(key).strip("'") for key, value in pairs if key}
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            key = target.slice if isinstance(target, ast.Subscript) else target
            names[node.value] = ast.unparse(key).strip("'")
    return names


def _pickle_without_secrets(path: Path, variable_for: SecretVariable) -> bytes:
    """Replaces each secret by a call of `os.getenv`. Drops frames, whose sizes would be wrong."""
    data, parts, copied, before = path.read_bytes(), [], 0, ""
    with path.open("rb") as file:
        for opcode, value, start in pickletools.genops(file):
            text = str(value) if "BINUNICODE" in opcode.name else ""
            # A global's name comes just before its value; a list of such names holds no secret.
            variable = text and variable_for(text, "" if text.isupper() and "_" in text else before)
            before = before if opcode.name in ("MEMOIZE", "FRAME") else text
            if variable or opcode.name == "FRAME":
                parts += [data[copied:start], _getenv(variable) if variable else b""]
                copied = file.tell()
    return b"".join([*parts, data[copied:]])


def _getenv(name: str) -> bytes:
    function = pickle.GLOBAL + b"os\ngetenv\n"
    return function + pickle.UNICODE + name.encode() + b"\n" + pickle.TUPLE1 + pickle.REDUCE
