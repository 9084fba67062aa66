"""Follows a value that code reads from a fake tensor, to see if it decides a shape or a branch.

`total += loss.item()` can be given any number. `x[: lengths.max().item()]` cannot. This module
only reads source, and goes by names: it knows no types, and follows no value into a call.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_METHODS_THAT_READ = {"item", "tolist", "numpy", "equal", "allclose", "array", "asarray"}
_BUILTINS_THAT_READ = {"float", "int", "bool"}
_MAKES_WHOLE = {"int", "bool", "floor", "ceil", "trunc", "astype", "argmax", "argmin"}
_MAKES_FRACTION = {"float", "mean", "exp", "sqrt"}
_IGNORES_VALUE = {"len", "shape", "size", "ndim", "dtype", "isinstance", "isnan", "isinf"}
_IGNORES_VALUE |= {"isfinite", "device"}
_COLLECTS = {"append", "extend", "add", "update"}
_ALLOCATES_NOTHING = {
    *_METHODS_THAT_READ,
    *_MAKES_WHOLE,
    *_MAKES_FRACTION,
    *_IGNORES_VALUE,
    *("min", "max", "sum", "abs", "round", "sorted", "any", "all", "zip", "enumerate"),
    *("list", "tuple", "dict", "str", "repr", "type", "format", "join", "time"),
    *("tensor", "as_tensor", "detach", "cpu", "state_dict", "zero_grad", "exit"),
    *("open", "Path", "mkdir", "makedirs", "replace", "rename", "remove", "barrier"),
}
# A function that shows, stores or scores a value, by a word of its name.
_RECORDS = re.compile(
    r"(?:^|_)(?:print|p?print0|log|info|debug|warn|warning|error|write|writerow|save|dumps?|report"
    r"|scalars?|postfix|description|score|accuracy|metrics?|append|extend|add|update)(?:_|$)"
)
_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Raise)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


@dataclass
class Uses:
    deciding_lines: set[int] = field(default_factory=set)  # none of them may be run
    is_returned: bool = False
    returns_whole: bool = False


class Source:
    """A value is *whole* if it is an integer or a truth value: only those can size a tensor."""

    def __init__(self, text: str) -> None:
        self._tree = ast.parse(text)
        self._parents = {
            child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)
        }

    def uses_of_read(self, line: int, is_whole: bool, is_truth: bool = False) -> Uses:
        """For a value that the code on this line has read from a tensor."""
        if reads := [call for call in self._calls_at(line) if _is_read(call)]:
            return self._follow(reads, is_whole)
        # Python or torch has read it, as in `if tensor:`, `range(tensor)` or f"{tensor:.2f}".
        if is_truth and (tests := list(self._tests_at(line))):
            return self._follow(tests, is_whole=True)
        calls = list(self._calls_at(line))
        if is_truth and (choices := [c for c in calls if _name(c) in ("min", "max", "sorted")]):
            return self._follow(choices, is_whole=False)
        is_text = any(isinstance(node, ast.JoinedStr) for node in self._nodes_at(line))
        is_shown = is_text or any(_RECORDS.search(_name(call)) for call in calls)
        if is_whole and not is_shown:
            return Uses({line})
        return self._follow(calls, is_whole=False)

    def uses_of_result(self, line: int, function: str, is_whole: bool) -> Uses:
        """For a value that a function has returned to this line."""
        calls = list(self._calls_at(line))
        return self._follow([call for call in calls if _name(call) == function] or calls, is_whole)

    def usual_truth(self, line: int) -> bool:
        """The answer that passes this line's `assert`, or skips the body of its `if`."""
        for test in self._tests_at(line):
            is_negated = any(isinstance(node, ast.Not) for node in ast.walk(test))
            return is_negated != isinstance(self._parents[test], ast.Assert | ast.While)
        return False

    def _nodes_at(self, line: int) -> Iterator[ast.expr]:
        for node in self._parents:
            if isinstance(node, ast.expr) and node.lineno <= line <= (node.end_lineno or 0):
                yield node

    def _calls_at(self, line: int) -> Iterator[ast.Call]:
        return (node for node in self._nodes_at(line) if isinstance(node, ast.Call))

    def _tests_at(self, line: int) -> Iterator[ast.expr]:
        nodes = self._nodes_at(line)
        return (node for node in nodes if getattr(self._parents[node], "test", None) is node)

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def _follow(self, starts: Iterable[ast.expr], is_whole: bool) -> Uses:
        uses, pending = Uses(), [(start, _is_whole(start, is_whole)) for start in starts]
        seen = set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self._next(*value, uses)
        return uses

    def _next(self, node: ast.expr, is_whole: bool, uses: Uses) -> Iterator[tuple[ast.expr, bool]]:
        """The expressions that get their value from this one."""
        parent = self._parents[node]
        if isinstance(parent, ast.keyword):
            parent = self._parents[parent]
        if isinstance(parent, ast.If | ast.While) and node is parent.test:
            yield from self._branch(parent, uses)
        elif isinstance(parent, ast.Assign):
            for target in parent.targets:
                yield from self._reads_of(target, is_whole)
        elif isinstance(parent, ast.AugAssign | ast.AnnAssign | ast.For | ast.comprehension):
            yield from self._reads_of(parent.target, is_whole)
        elif isinstance(parent, ast.Return):
            uses.is_returned, uses.returns_whole = True, uses.returns_whole or is_whole
        elif not isinstance(parent, ast.expr) or _ends_at(parent):
            return
        elif is_whole and _is_decided(parent, node) and not self._is_only_shown(parent):
            uses.deciding_lines.add(node.lineno)
        else:
            if isinstance(parent, ast.NamedExpr):
                yield from self._reads_of(parent.target, is_whole)
            if isinstance(parent, ast.Call) and _name(parent) in _COLLECTS:
                yield from self._reads_of(getattr(parent.func, "value", parent), is_whole)
            yield parent, _is_whole(parent, is_whole)

    def _branch(self, branch: ast.If | ast.While, uses: Uses) -> Iterator[tuple[ast.expr, bool]]:
        """Either way is right if neither allocates. What they assign depends on the value."""
        nodes = [node for part in (*branch.body, *branch.orelse) for node in ast.walk(part)]
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        if isinstance(branch, ast.While) and any(_name(call) == "step" for call in calls):
            return  # it only decides how long the training lasts
        raised = {part for node in nodes if isinstance(node, ast.Raise) for part in ast.walk(node)}
        if isinstance(branch, ast.While) or not all(_is_harmless(c) or c in raised for c in calls):
            uses.deciding_lines.add(branch.test.lineno)
            return
        for node in nodes:
            if isinstance(node, _JUMPS):
                uses.deciding_lines.add(node.lineno)
            elif isinstance(node, ast.Assign | ast.AugAssign):
                is_copy = ast.unparse(node.value) in ast.unparse(branch.test)  # `best = loss`
                yield node.value, not is_copy or isinstance(node.value, ast.Constant)

    def _reads_of(self, target: ast.expr, is_whole: bool) -> Iterator[tuple[ast.expr, bool]]:
        """A variable is followed in its function, and an attribute in the whole file."""
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                yield from self._reads_of(element, is_whole)
        elif isinstance(target, ast.Subscript | ast.Starred):
            yield from self._reads_of(target.value, is_whole)
        elif isinstance(target, ast.Name | ast.Attribute):
            scope = next(node for node in self._ancestors(target) if isinstance(node, _SCOPES))
            for node in ast.walk(scope if isinstance(target, ast.Name) else self._tree):
                is_same = type(node) is type(target) and _name(node) == _name(target)
                if is_same and isinstance(node, ast.expr) and _is_loaded(node):
                    yield node, is_whole

    def _is_only_shown(self, node: ast.AST) -> bool:
        return any(
            isinstance(outer, ast.JoinedStr | ast.Raise)
            or (isinstance(outer, ast.Call) and _name(outer) == "print")
            for outer in self._ancestors(node)
        )


def _name(node: ast.AST) -> str:
    """The last name of a variable, an attribute or a function that is called."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _is_loaded(node: ast.expr) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _is_read(call: ast.Call) -> bool:
    is_builtin = isinstance(call.func, ast.Name)
    return _name(call) in (_BUILTINS_THAT_READ if is_builtin else _METHODS_THAT_READ)


def _is_harmless(call: ast.Call) -> bool:
    return _name(call) in _ALLOCATES_NOTHING or bool(_RECORDS.search(_name(call)))


def _ends_at(node: ast.expr) -> bool:
    """Whether an expression is the same for any finite value of its parts, or is only text."""
    if isinstance(node, ast.Compare):
        return all(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops)
    is_named = isinstance(node, ast.Call | ast.Attribute)
    return isinstance(node, ast.FormattedValue) or (is_named and _name(node) in _IGNORES_VALUE)


def _is_decided(node: ast.expr, by: ast.expr) -> bool:
    """Whether a whole number in one part may decide what an expression allocates."""
    if isinstance(node, ast.Subscript):
        return by is node.slice
    if isinstance(node, ast.Call):
        return by is not node.func and not _is_harmless(node)
    chosen: list[ast.expr] = []
    if isinstance(node, ast.IfExp) and by is node.test:
        chosen = [node.body, node.orelse]
    elif isinstance(node, ast.BoolOp):
        chosen = node.values[node.values.index(by) + 1 :]
    inner = (call for part in chosen for call in ast.walk(part) if isinstance(call, ast.Call))
    return not all(map(_is_harmless, inner))


def _is_whole(node: ast.expr, has_whole_part: bool) -> bool:
    if isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not):
        return True
    if isinstance(node, ast.Call):
        is_rounded = _name(node) == "round" and len(node.args) == 1
        if is_rounded or _name(node) in _MAKES_WHOLE:
            return True
        return has_whole_part and _name(node) not in _MAKES_FRACTION
    return has_whole_part and not isinstance(getattr(node, "op", None), ast.Div)
