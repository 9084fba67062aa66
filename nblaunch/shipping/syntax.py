"""Parses and compiles a cell, and explains the syntax that a rank cannot run."""

import ast
import functools
import re
import warnings
from collections.abc import Callable
from types import CodeType

from nblaunch.errors import LaunchError

# What only IPython understands, and what to write in its place.
_IPYTHON = (
    (
        r"(.*=)?\s*!.*",
        "A shell escape cannot run on a rank. Move it to an earlier cell, or use subprocess.run().",
    ),
    (r"\s*%%\w.*", "A second cell magic cannot run on a rank. Remove it."),
    (r"\s*%env\b.*", "%env cannot run on a rank. Put --env NAME=value on the %%launch line."),
    (r"\s*%cd\b.*", "%cd cannot run on a rank. Put --cwd FOLDER on the %%launch line."),
    (
        r"\s*%time(it)?\b.*",
        "A timing magic cannot run on a rank. Remove it, or use time.perf_counter().",
    ),
    (r"(.*=)?\s*%\w.*", "A magic cannot run on a rank. Move it to an earlier cell."),
    (r"\s*\?.*|[\w.\s]+\?\??", "IPython's help cannot run on a rank. Ask in another cell."),
)


def check_cell(source: str) -> None:
    """Raises LaunchError unless a rank can compile the cell."""
    parse_cell(source)


def parse_cell(source: str, future_flags: int = 0) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks give them, with the right file name
            tree = ast.parse(source, "<cell>")
            compile_node(tree, "<cell>", future_flags)  # finds more, such as a stray `return`
    except SyntaxError as error:
        raise LaunchError(_explain(error, source)) from None
    except ValueError as error:
        raise LaunchError(f"The cell is not valid Python: {error}.") from None
    return tree


def parse_statements(source: str) -> list[ast.stmt] | None:
    """Returns the top-level statements, or None if the source is not valid. Gives no warnings."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: nested too deep
        return None


@functools.lru_cache(maxsize=1)
def nodes_of(tree: ast.Module) -> tuple[ast.AST, ...]:
    """As `ast.walk`, for a tree that is read several times before it is changed."""
    return tuple(ast.walk(tree))


def compile_cell(
    source: str,
    filename: str,
    future_flags: int = 0,
    edit: Callable[[ast.Module], ast.Module] = lambda tree: tree,
) -> tuple[CodeType, CodeType]:
    """Returns the cell's statements, and the expression for its result, which may be `None`."""
    tree = edit(ast.parse(source, filename))
    last = tree.body[-1] if tree.body else None
    result = ast.parse("None", mode="eval")
    if isinstance(last, ast.Expr) and not _text_after(last, source).startswith(b";"):
        tree.body.pop()
        result = ast.Expression(last.value)
    return compile_node(tree, filename, future_flags), compile_node(result, filename, future_flags)


def compile_node(node: ast.Module | ast.Expression, filename: str, flags: int = 0) -> CodeType:
    mode = "exec" if isinstance(node, ast.Module) else "eval"
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: CodeType = compile(node, filename, mode, flags, dont_inherit=True)
    return code


def _text_after(node: ast.stmt, source: str) -> bytes:
    line = source.encode().splitlines()[(node.end_lineno or node.lineno) - 1]
    return line[node.end_col_offset :].lstrip()


def _explain(error: SyntaxError, source: str) -> str:
    lines = source.split("\n")
    if not error.lineno or error.lineno > len(lines):
        return f"The cell is not valid Python: {error.msg}."
    line = lines[error.lineno - 1].rstrip()
    for pattern, advice in _IPYTHON:
        if re.fullmatch(pattern, line):
            return f"Line {error.lineno} of the cell is IPython syntax:\n    {line}\n{advice}"
    caret = " " * max((error.offset or 1) - 1, 0) + "^"
    heading = f"{type(error).__name__} in line {error.lineno} of the cell: {error.msg}"
    return f"{heading}\n    {line}\n    {caret}"
