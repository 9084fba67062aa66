"""Reads from a program's source which loop a checkpoint resumes, and how it numbers its steps.

Between two iterations of that loop, everything is as `cfg.restore` would leave it: the scheduler
has stepped, and the next batch has not been drawn. No other point is known to be so.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)
_RANGES = ("range", "trange")
_WRAPPERS = ("tqdm", "track", "progress_bar")

Loop = ast.For | ast.While


class ParsedFile:
    """One file, or one cell."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self._parents = {c: n for n in ast.walk(self.tree) for c in ast.iter_child_nodes(n)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain `node`, from the innermost up to its function or module."""
        while not isinstance(node, _SCOPES):
            node = self._parents[node]
            yield node

    def loops_around(self, node: ast.AST) -> list[Loop]:
        """Those that repeat it, which a `for` does not do with its own header."""
        chain = [node, *self.around(node)]
        pairs = itertools.pairwise(chain)
        return [each for inner, each in pairs if isinstance(each, _LOOPS) and inner in each.body]

    def scope_of(self, node: ast.AST) -> ast.AST:
        return list(self.around(node))[-1]

    def assignments(self, node: ast.AST, text: str, before: float = math.inf) -> list[ast.stmt]:
        """Those to a variable in the function or module that has `node`, other than constants."""
        scope = self.scope_of(node)
        found = (each for each in _assignments(scope, text) if self.scope_of(each) is scope)
        return [each for each in found if each.lineno < before and not _is_constant(each)]

    def calls_at(self, line: int) -> list[ast.Call]:
        calls = (node for node in self._parents if isinstance(node, ast.Call))
        return [call for call in calls if call.lineno <= line <= (call.end_lineno or 0)]

    @cached_property
    def saves(self) -> list[ast.Call]:
        """The calls of `cfg.save` that may be made during training: in a loop or a function."""
        assigned = (node for node in self._parents if isinstance(node, ast.Assign))
        configs = {_text(node.targets[0]) for node in assigned if _name_of(node.value) == "config"}
        return [
            node
            for node in self._parents
            if isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr == "save"
            and node.keywords
            and (_text(node.func.value) in configs or _is_named_config(node.func.value))
            and (self.loops_around(node) or self.scope_of(node) is not self.tree)
        ]


@dataclass(frozen=True)
class Site:
    """The line that one frame of a stack is at."""

    source: ParsedFile
    line: int

    @property
    def call(self) -> ast.Call | None:
        return next(iter(self.source.calls_at(self.line)), None)

    def call_of(self, method: str) -> ast.Call | None:
        return next((c for c in self.source.calls_at(self.line) if _name_of(c) == method), None)

    def loops(self) -> list[Loop]:
        """The innermost first."""
        return self.source.loops_around(call) if (call := self.call) else []


@dataclass(frozen=True)
class StepLoop:
    """When its header is reached again, `variable + offset` is the step of a checkpoint."""

    depth: int  # of its frame in the stack
    node: Loop
    variable: str
    offset: int
    passes_over: list[str]  # the variables in its header, if it is a `for` within another loop

    @property
    def header(self) -> range:
        return range(self.node.lineno, self.node.body[0].lineno)


def find_step_loop(stack: Sequence[Site], restore: Sequence[Site]) -> StepLoop | None:
    """The stacks are those of an optimizer's step and of `cfg.restore`, the innermost first."""
    around_restore = {loop for site in restore for loop in site.loops()}
    loops = [(depth, loop) for depth, site in enumerate(stack) for loop in site.loops()]
    loops = [(depth, loop) for depth, loop in loops if loop not in around_restore]
    for depth, loop in loops:
        # The position in an outer loop would be lost, unless the program takes care of that.
        start = _start_in(stack[depth:], loop, restore) if loop is loops[-1][1] else None
        found = _from_restore(stack[depth].source, loop, start) if start else None
        found = found or _from_save(stack[depth], loop)
        if found and loop.body[0].lineno > loop.lineno:
            is_inner = loop is not loops[-1][1]
            header = ast.walk(loop.iter) if isinstance(loop, ast.For) and is_inner else ()
            return StepLoop(depth, loop, *found, [_text(n) for n in header if _is_variable(n)])
    return None


def stale_object(
    given: ast.Call,
    kinds: Mapping[str, str],
    loop: StepLoop,
    sources: Collection[ParsedFile],
) -> str | None:
    """The name of an object in the call `given` that may be out of date between two iterations.

    A kind is "model", "object" or "value". The last is a container or a tensor.
    """
    for keyword in given.keywords:
        name, text = keyword.arg or _text(keyword.value), _text(keyword.value)
        kind = kinds.get(keyword.arg) if keyword.arg else "value"
        if kind is None:  # the step, or `keep`
            continue
        is_named = _is_variable(keyword.value)
        if _assignments(loop.node, text) or (kind == "value" and not is_named):
            return name
        for source in sources if kind != "model" else ():
            for save in source.saves:
                same = (_text(k.value) for k in save.keywords if k.arg == keyword.arg)
                if kind == "value" and next(same, text) != text:
                    return name
                if _is_prepared(source, save, text):
                    return name
    return None


@dataclass(frozen=True)
class _Start:
    """Where the result of `cfg.restore` goes: the expression `text` is the step plus `added`."""

    text: str
    added: int
    source: ParsedFile
    statement: ast.stmt


def _start_of(restore: Sequence[Site]) -> _Start | None:
    """It follows `return cfg.restore(…)` to the function's caller."""
    method = "restore"
    for site in restore:
        if not (call := site.call_of(method)):
            return None
        statement = next(n for n in site.source.around(call) if isinstance(n, ast.stmt))
        if isinstance(statement, ast.Return) and statement.value is call:
            method = getattr(site.source.scope_of(call), "name", "")
            continue
        if isinstance(statement, ast.For):
            return _Start(_text(call), 0, site.source, statement)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            value, added = _split_sum(statement.value)
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if value is call and _is_variable(target):
                return _Start(_text(target), added, site.source, statement)
        return None
    return None


def _start_in(stack: Sequence[Site], loop: Loop, restore: Sequence[Site]) -> _Start | None:
    """The same where the loop begins, if it has come there unchanged. `stack[0]` has the loop."""
    if not (start := _start_of(restore)):
        return None
    scopes = [site.source.scope_of(site.call or loop) for site in stack]
    home = start.source.scope_of(start.statement)
    if home not in scopes and _is_changed(start.source, start.statement, start, math.inf):
        return None
    for depth in reversed(range(scopes.index(home) + 1 if home in scopes else len(stack))):
        site, scope = stack[depth], scopes[depth]
        if scope is not home and isinstance(scope, ast.FunctionDef):
            call = stack[depth + 1].call_of(scope.name) if stack[depth + 1 :] else None
            start = replace(start, text=_passed_as(start.text, call, scope))
        if _is_changed(site.source, site.call or loop, start, site.line if depth else loop.lineno):
            return None
    return start


def _is_changed(source: ParsedFile, node: ast.AST, start: _Start, before: float) -> bool:
    is_home = source is start.source and source.scope_of(node) is source.scope_of(start.statement)
    changes = source.assignments(node, start.text, before)
    return any(not is_home or change.lineno > start.statement.lineno for change in changes)


def _passed_as(text: str, call: ast.Call | None, function: ast.FunctionDef) -> str:
    """A variable's name inside a function. Empty if a parameter of another value hides it."""
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    names = names[1:] if names[:1] == ["self"] else names
    passed = dict(zip(names, call.args, strict=False)) if call else {}
    passed |= {k.arg: k.value for k in call.keywords if k.arg} if call else {}
    is_hidden = text in (*names, *(each.arg for each in function.args.kwonlyargs))
    return next((n for n, value in passed.items() if _text(value) == text), text * (not is_hidden))


def _from_restore(source: ParsedFile, loop: Loop, start: _Start) -> tuple[str, int] | None:
    """For `for step in range(start, N)`, and for a counter that begins at `start`."""
    if counted := _counted(loop):
        value, added = _split_sum(counted[1])
        if _text(value) == start.text:
            return counted[0], 1 - added - start.added
    copies = [
        _text(node.targets[0])
        for node in ast.walk(source.scope_of(loop))
        if isinstance(node, ast.Assign)
        and _text(node.value) == start.text
        and source.assignments(loop, _text(node.targets[0]), before=loop.lineno) == [node]
    ]
    for counter in (start.text, *copies):
        rises = any(_increase(node, counter) for node in _assignments(source.tree, counter))
        only_rises = rises and all(_increase(node, counter) for node in _assignments(loop, counter))
        if only_rises and _ends_by(loop, counter, start.text):
            return counter, -start.added
    return None


def _from_save(site: Site, loop: Loop) -> tuple[str, int] | None:
    """For a loop with `cfg.save(step + 1, …)` in it, which shows how it numbers its steps."""
    source = site.source
    for save in source.saves:
        steps = [*save.args, *(k.value for k in save.keywords if k.arg == "step")]
        if not steps or source.loops_around(save)[:1] != [loop]:
            continue
        value, added = _split_sum(steps[0])
        variable, is_before_step = _text(value), save.lineno < site.line
        inside = (
            n for n in source.around(save) if isinstance(n, ast.If) and n.lineno > loop.lineno
        )
        # Such a program may be able to resume only at the end of a pass over its data.
        if any(word in _text(n.test).lower() for n in inside for word in ("len(", "epoch")):
            continue
        if (counted := _counted(loop)) and counted[0] == variable:
            return variable, added + is_before_step
        changes = _assignments(loop, variable)
        is_counter = [_increase(change, variable) for change in changes] == ["1"]
        if is_counter and source.loops_around(changes[0])[0] is loop:
            return variable, added + is_before_step - (changes[0].lineno > save.lineno)
    return None


def _counted(loop: Loop) -> tuple[str, ast.expr] | None:
    """The variable of a `for` loop that rises by 1, and the expression of its first value."""
    if not isinstance(loop, ast.For):
        return None
    target, values = loop.target, loop.iter
    while isinstance(values := getattr(values, "value", values), ast.Call):  # `bar := tqdm(…)`
        name, args = _name_of(values), values.args
        keyword = next((k.value for k in values.keywords if k.arg == "start"), ast.Constant(0))
        if name in ("zip", "enumerate") and isinstance(target, ast.Tuple):
            target = target.elts[0]
        if name in (*_WRAPPERS, "zip") and args:
            values = args[0]
            continue
        if name in _RANGES and len(args) < 3:
            first = args[0] if len(args) == 2 else keyword
        elif name == "count" and len(args) + len(values.keywords) < 2:
            first = args[0] if args else keyword
        elif name == "enumerate":
            first = args[1] if len(args) == 2 else keyword
        else:
            return None
        is_kept = _assignments(loop, _text(target)) == [loop]
        return (target.id, first) if isinstance(target, ast.Name) and is_kept else None
    return None


def _ends_by(loop: Loop, counter: str, start: str) -> bool:
    """Whether the counter decides how much is left to do."""
    if isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant):
        return bool(_assignments(loop, counter))
    header = loop.test if isinstance(loop, ast.While) else loop.iter
    exits = (
        node.test
        for node in ast.walk(loop)
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Return)
    )
    return _mentions(header, start) or any(_mentions(test, counter) for test in (header, *exits))


def _is_prepared(source: ParsedFile, save: ast.Call, text: str) -> bool:
    """Whether the block with the save has `state["best"] = best`, or `optimizer.eval()`."""
    block = next(n for n in source.around(save) if isinstance(n, (ast.If, *_LOOPS, *_SCOPES)))
    if isinstance(block, _LOOPS) or any(
        _name_of(n) in ("step", "backward") for n in ast.walk(block)
    ):
        return False  # it is the body of the loop
    for node in ast.walk(block):
        if isinstance(node, ast.Call) and node.lineno < save.lineno:
            owner = getattr(node.func, "value", None)
            if owner and _text(owner) == text and not _name_of(node).startswith("get"):
                return True
        elif isinstance(getattr(node, "ctx", None), ast.Store) and _mentions(node, text):
            return True
    return False


def _assignments(tree: ast.AST, text: str) -> list[ast.stmt]:
    """The statements that give this variable a value."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = (part for target in targets for part in ast.walk(target))
            if any(isinstance(getattr(p, "ctx", 0), ast.Store) and _text(p) == text for p in parts):
                found.append(node)
    return list(found)


def _is_constant(statement: ast.AST) -> bool:
    value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
    return isinstance(value, ast.Constant)


def _increase(node: ast.AST, text: str) -> str:
    """The text of what `step += 1` or `step = step + 1` adds. Empty for another statement."""
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        return _text(node.value)
    if isinstance(node, ast.Assign) and isinstance(value := node.value, ast.BinOp):
        return (
            _text(value.right)
            if isinstance(value.op, ast.Add) and _text(value.left) == text
            else ""
        )
    return ""


def _split_sum(node: ast.expr) -> tuple[ast.expr, int]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, ast.Constant(int(number))):
            return left, number if isinstance(sign, ast.Add) else -number
    return node, 0


def _is_variable(node: ast.AST) -> bool:
    """Such as `step`, `self.step` or `state["step"]`, which can be evaluated with no effect."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_variable(node.value)
    return _is_variable(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name


def _is_named_config(node: ast.expr) -> bool:
    return _name_of(node) == "config" or _text(node).rpartition(".")[2] == "cfg"


def _mentions(tree: ast.AST, text: str) -> bool:
    return any(_is_variable(node) and _text(node) == text for node in ast.walk(tree))


def _name_of(node: ast.AST) -> str:
    """The last part of the name of the function that a call calls. Empty for another node."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _text(node: ast.AST) -> str:
    return ast.unparse(node)
