"""Finds code that asks for a global by a string, as `globals().get("lr")` and `eval(text)` do."""

import ast
import linecache
from collections.abc import Container, Iterable, Iterator
from types import CodeType
from typing import Any

from nblaunch.shipping import bytecode
from nblaunch.shipping.parts import walk
from nblaunch.shipping.syntax import parse_statements

_EVERYWHERE = frozenset({"globals", "eval", "exec"})
_AT_TOP_LEVEL = frozenset({"locals", "vars", "dir"})  # in a function, they give its own names
_ATTRIBUTES = frozenset({"f_globals", "f_locals", "__globals__"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MAX_PARTS, _MAX_LENGTH = 1000, 200  # of one value, and of a string in it, that may hold a name


def constant_key(node: ast.AST) -> str | None:
    """Returns "lr" for `globals()["lr"]`, `vars().get("lr", 1)` or `"lr" in dir()`."""
    match node:
        case (
            ast.Subscript(owner, ast.Constant(str(key)))
            | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [owner])
            | ast.Call(
                ast.Attribute(owner, "get" | "pop" | "setdefault"), [ast.Constant(str(key)), *_]
            )
        ) if _is_namespace(owner):
            return key
    return None


def _is_namespace(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name), []):
            return name == "globals" or name in _AT_TOP_LEVEL
        case ast.Call(ast.Attribute(owner, "keys"), []):
            return _is_namespace(owner)
    return False


class Lookups:
    """What the shipped code does to ask for globals, apart from naming them."""

    def __init__(self, defined: Container[str]) -> None:
        self.any_name = False  # it may read any global, by a string that it computes
        self.may_miss = False  # it may go on without an error if a global is missing
        self._defined = defined  # a notebook may have an `eval` of its own
        self._codes: list[CodeType] = []

    def add_cell(self, tree: ast.Module, code: CodeType) -> None:
        own = bytecode.names_used([code], bytecode.BINDS)
        self._add(code)
        self.any_name |= _reads_any_name(tree, self._builtins() - set(own))

    def add_function(self, code: CodeType) -> None:
        self._add(code)
        builtins = self._builtins() & _EVERYWHERE
        if not self.any_name and any(_may_look_up(c, builtins) for c in bytecode.nested(code)):
            statement = _statement_of(code)
            self.any_name = not statement or _reads_any_name(statement, builtins)

    def _add(self, code: CodeType) -> None:
        self._codes.append(code)
        signs = {"NameError", *_EVERYWHERE, *_AT_TOP_LEVEL}
        reads = bytecode.names_used(bytecode.nested(code), bytecode.READS)
        self.may_miss |= not signs.isdisjoint(reads)

    def _builtins(self) -> frozenset[str]:
        return frozenset(name for name in _EVERYWHERE | _AT_TOP_LEVEL if name not in self._defined)

    def spelled_out(self, names: Iterable[str], values: Iterable[Any]) -> list[str]:
        """Returns those of the names that a string has, in the code or in one of the values.

        "model_" and "layer" stand for `model_a` and `layer2` too, as in an f-string.
        """
        codes = [part for code in self._codes for part in bytecode.nested(code)]
        strings = _strings([*values, *(code.co_consts for code in codes)])
        words = set(bytecode.identifiers(strings))
        words.update(n for code in codes if "__main__" in code.co_names for n in code.co_names)
        prefixes = tuple(word for word in words if word.endswith("_") and word.strip("_"))
        suffixes = tuple(word for word in words if word.startswith("_") and word.strip("_"))
        return [
            name
            for name in names
            if {name, name.rstrip("0123456789")} & words
            or name.startswith(prefixes)
            or name.endswith(suffixes)
        ]


def _strings(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        parts = (part for part, *_ in walk("", value, _MAX_PARTS))
        yield from (part for part in parts if type(part) is str and len(part) <= _MAX_LENGTH)


def _may_look_up(code: CodeType, builtins: frozenset[str]) -> bool:
    names = set(code.co_names)
    return bool(
        builtins.intersection(bytecode.names_used([code], bytecode.READS))
        or names & {"__main__", *_ATTRIBUTES}
        or "__main__" in code.co_consts
        or names >= {"modules", "__name__"}
    )


def _statement_of(code: CodeType) -> ast.stmt | None:
    """Returns the top-level statement that defines the code, if its source is known."""
    statements = parse_statements("".join(linecache.getlines(code.co_filename))) or ()
    found = next((s for s in statements if (s.end_lineno or 0) >= code.co_firstlineno), None)
    names = {getattr(node, "name", "<lambda>") for node in ast.walk(found)} if found else ()
    return found if code.co_name in names else None  # the file may have been edited since it ran


def _reads_any_name(root: ast.AST, builtins: frozenset[str]) -> bool:
    pending = [(root, builtins)]
    while pending:
        node, builtins = pending.pop()
        children = list(ast.iter_child_nodes(node))
        match node:
            case _ if constant_key(node):
                children = list(getattr(node, "args", ()))
            case ast.Subscript(owner, key, ast.Store()) if _is_namespace(owner):
                children = [key]
            case ast.Call(ast.Attribute(owner, "update")) if _is_namespace(owner):
                children = children[1:]
            case ast.Call(ast.Name("eval" | "exec"), [ast.Constant()] | [_, _, *_]):
                children = children[1:]
            case _ if _gives_all_names(node, builtins):
                return True
        inner = builtins & _EVERYWHERE if isinstance(node, _FUNCTIONS) else builtins
        pending += [(child, inner) for child in children]
    return False


def _gives_all_names(node: ast.AST, builtins: frozenset[str]) -> bool:
    match node:
        case ast.Name(name, ast.Load()):
            return name in builtins & _EVERYWHERE
        case ast.Call(ast.Name(name), []):
            return name in builtins
        case ast.Attribute(_, name):
            return name in _ATTRIBUTES
        case (
            ast.alias("__main__")
            | ast.ImportFrom("__main__")
            | ast.Call(_, [ast.Constant("__main__")])
            | ast.Subscript(
                ast.Attribute(_, "modules"), ast.Constant("__main__") | ast.Name("__name__")
            )
        ):
            return True
    return False
