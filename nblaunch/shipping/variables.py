"""Finds the literals in a program that are its settings, and gives them new values on a rank."""

import ast
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nblaunch.shipping.syntax import nodes_of

_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Literal:
    name: str
    node: ast.expr
    value: Any
    is_keyword: bool = False  # of a call, or a parameter's default; otherwise it is assigned
    is_own: bool = True  # false for a keyword of a function that the code does not define


def is_plain(value: Any) -> bool:
    """Whether `--set` could have given the value."""
    items = value if type(value) in (list, tuple) else [value]
    return len(items) <= 100 and all(type(item) in _SCALARS for item in items)


def top_level(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        match statement:
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                yield from statement.body
            case _:
                yield statement


def literals(tree: ast.Module) -> dict[str, list[Literal]]:
    """By name: its one assignment at the top level, or else the keywords with that name."""
    assigned = [found for s in top_level(tree.body) for found in _assignments(s)]
    counts = Counter(literal.name for literal in assigned)
    found = {literal.name: [literal] for literal in assigned if counts[literal.name] == 1}
    for literal in _keywords(tree):
        if literal.name not in counts:
            found.setdefault(literal.name, []).append(literal)
    return found


def _assignments(statement: ast.stmt) -> Iterator[Literal]:
    match statement:
        case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(
            ast.Name(name), _, ast.expr() as node
        ):
            yield from _literal(name, node)
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(nodes)) if len(targets) == len(nodes):
            for target, node in zip(targets, nodes, strict=True):
                yield from _literal(target.id, node) if isinstance(target, ast.Name) else ()


def _keywords(tree: ast.Module) -> Iterator[Literal]:
    functions = [node for node in nodes_of(tree) if isinstance(node, ast.FunctionDef)]
    for arguments in (function.args for function in functions):
        pairs = [
            *zip(reversed(arguments.args), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        for parameter, default in pairs:
            yield from _literal(parameter.arg, default, is_keyword=True) if default else ()
    defined = {function.name for function in functions}
    for call in (node for node in nodes_of(tree) if isinstance(node, ast.Call)):
        is_own = getattr(call.func, "id", None) in defined
        for keyword in (keyword for keyword in call.keywords if keyword.arg):
            yield from _literal(str(keyword.arg), keyword.value, is_keyword=True, is_own=is_own)


def _literal(name: str, node: ast.expr, **kind: bool) -> Iterator[Literal]:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return
    if is_plain(value):
        yield Literal(name, node, value, **kind)


def call_keywords(function: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The plain values that the parameters of a function have in a call with these arguments."""
    try:
        call = inspect.signature(function).bind(*args)
    except (TypeError, ValueError):
        return {}
    call.apply_defaults()
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = [name for name, found in call.signature.parameters.items() if found.kind in kinds]
    return {name: call.arguments[name] for name in named if is_plain(call.arguments[name])}


class VariableEdits:
    """`applied(name, where, old, new)` is called for each change."""

    def __init__(
        self, values: Mapping[str, Any], applied: Callable[[str, str, Any, Any], object]
    ) -> None:
        self._left, self._applied = dict(values), applied

    def edit_tree(self, tree: ast.Module, place: str, earlier: Container[str] = ()) -> ast.Module:
        """Lines keep their numbers. `place` names the code, as in "the cell".

        A keyword stays as it is if a variable of that name is among the `earlier` ones.
        """
        found = literals(tree) if self._left else {}
        found = {n: each for n, each in found.items() if not (each[0].is_keyword and n in earlier)}
        replacements = {}
        for name in [name for name in self._left if name in found]:
            value = self._left.pop(name)
            for literal in found[name]:
                where = f"{name}, in line {literal.node.lineno} of {place}"
                new = self._change(name, where, literal.value, value)
                replacements[literal.node] = ast.parse(repr(new), mode="eval").body
        if replacements:
            _Replacer(replacements).visit(tree)
        return tree

    def edit_call(self, function: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        own = call_keywords(function, args) if self._left else {}
        if own.keys().isdisjoint(self._left):
            return function, args
        call = inspect.signature(function).bind(*args)
        for name in [name for name in self._left if name in own]:
            where = f"the function's argument {name}"
            call.arguments[name] = self._change(name, where, own[name], self._left.pop(name))
        return functools.partial(function, **call.kwargs), call.args

    def edit_globals(self, namespace: dict[str, Any]) -> None:
        """For the names that no assignment or argument has taken."""
        for name in [name for name in self._left if is_plain(namespace.get(name, ...))]:
            where = f"{name}, from an earlier cell"
            namespace[name] = self._change(name, where, namespace[name], self._left.pop(name))

    def _change(self, name: str, where: str, old: Any, new: Any) -> Any:
        if (type(old), type(new)) in ((float, int), (tuple, list)):  # JSON has lost the type
            new = type(old)(new)
        self._applied(name, where, old, new)
        return new


class _Replacer(ast.NodeTransformer):
    def __init__(self, replacements: Mapping[ast.expr, ast.expr]) -> None:
        self._replacements = replacements

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.expr) or node not in self._replacements:
            return self.generic_visit(node)
        for part in ast.walk(new := self._replacements[node]):
            ast.copy_location(part, node)
        return new


NO_EDITS = VariableEdits({}, print)
