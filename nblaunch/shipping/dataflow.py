"""Follows a cell's control flow to find the names that it reads before it has assigned them."""

import ast
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from inspect import CO_OPTIMIZED
from types import CodeType

from nblaunch.shipping import bytecode
from nblaunch.shipping.lookups import constant_key
from nblaunch.shipping.syntax import compile_node

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")

# Decorators that are known not to call what they decorate.
_NON_CALLING = frozenset(
    {"cache", "compile", "contextmanager", "dataclass", "inference_mode", "lru_cache", "no_grad"}
)


@dataclass
class NameRead:
    """One place at which a cell may read a global that it has not assigned."""

    name: str
    assigned: frozenset[str]  # what the cell has surely assigned by then
    certain: bool  # False if the cell may have assigned the name by then, or may not read it
    deferred: bool = False  # a function makes the read, when it is called


@dataclass(frozen=True)
class NameUsage:
    """How a cell uses global names."""

    reads: list[NameRead]
    assigns: set[str]  # every global that the cell may assign
    reads_later: set[str]  # the globals that its functions and methods read
    # The line by which a name has been assigned, though perhaps its own value: `m = m.to(gpu)`.
    rebinds: dict[str, int]


def analyze_cell(tree: ast.Module) -> NameUsage:
    flow, rebinds = _FlowVisitor(), dict[str, int]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for statement in tree.body:
            start = len(flow.reads)
            flow.visit(statement)
            read_here = {read.name for read in flow.reads[start:] if read.certain}
            for name in flow.sure | (flow.maybe & read_here):
                rebinds.setdefault(name, statement.end_lineno or 0)
    later = set().union(*flow.deferred.values())
    # A function that nothing names may still be called, by a registry or an exit handler.
    for name in sorted(later):
        flow.read(name, certain=False)
    for read in flow.reads:
        if read.deferred and read.name in flow.maybe:
            read.certain = False
    return NameUsage(flow.reads, flow.maybe, later | flow.quoted, rebinds)


class _FlowVisitor(ast.NodeVisitor):
    """Visits the top level in the order of execution. Inner scopes are left to the compiler."""

    def __init__(self) -> None:
        self.reads: list[NameRead] = []
        self.sure: frozenset[str] = frozenset()  # the names that are surely assigned by now
        self.maybe: set[str] = set()  # the names that may be
        self.deferred: dict[str, set[str]] = {}  # by function or class: what it reads when called
        self.quoted: set[str] = set()  # what functions may look up by a string

    def read(self, name: str, *, certain: bool = True, deferred: bool = False) -> None:
        """Records a read. If the name is a function of the cell, records its reads too."""
        pending, seen = [(name, deferred)], {name}
        while pending:
            name, deferred = pending.pop()
            if name not in self.sure:
                needed = certain and name not in self.maybe
                self.reads.append(NameRead(name, self.sure, needed, deferred))
            unseen = self.deferred.get(name, seen) - seen
            seen |= unseen
            pending += [(other, True) for other in sorted(unseen)]

    def assign(self, name: str | None) -> None:
        if name:
            self.sure |= {name}
            self.maybe.add(name)

    def block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node:
                self.visit(node)

    def one_of(self, *branches: Sequence[ast.AST | None]) -> None:
        before, ends = self.sure, []
        for branch in branches:
            self.sure = before
            self.block(branch)
            if not (branch and isinstance(branch[-1], ast.Raise)):
                ends.append(self.sure)
        self.sure = frozenset.intersection(*ends) if ends else before

    def loop(self, body: Sequence[ast.AST], otherwise: Sequence[ast.AST]) -> None:
        start = len(self.reads)
        self.one_of(body, [])
        # A read under a condition may wait for a later round, which the body has assigned for.
        always = {
            node.id
            for statement in body
            if not isinstance(statement, ast.If | ast.Try)
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }
        for read in self.reads[start:]:
            if read.name in self.maybe and read.name not in always:
                read.certain = False
        self.one_of(otherwise, [])

    def scope(self, node: ast.Module | ast.Expression) -> set[str]:
        """Records what an inner scope reads at once. Returns what its functions read later."""
        code = compile_node(node, "<cell>")
        now, later = _split_by_run_time(code)
        self.maybe.update(bytecode.names_used(bytecode.nested(code), bytecode.WRITES))
        in_class = bytecode.names_used(now[1:], bytecode.BINDS)
        for name in bytecode.names_used(now, bytecode.READS):
            self.read(name, certain=name not in in_class)
        quoted = [*bytecode.names_quoted(code), *filter(None, map(constant_key, ast.walk(node)))]
        for name in quoted:
            self.read(name, certain=False)
        self.quoted.update(quoted if later else ())
        return set(bytecode.names_used(later, bytecode.READS))

    def visit(self, node: ast.AST) -> None:
        if key := constant_key(node):
            self.read(key, certain=False)
        super().visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self.read(node.id)
        if not isinstance(node.ctx, ast.Load):
            self.assign(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.block([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.block([node.annotation, node.value, node.value and node.target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.read(node.target.id)
        self.block([node.value, node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.block([node.value, node.target])

    def visit_alias(self, node: ast.alias) -> None:
        self.assign(node.asname or node.name.partition(".")[0])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self.one_of(node.values[1:], [])

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self.one_of([node.body], [node.orelse])

    def visit_If(self, node: ast.If) -> None:
        match node.test:
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                self.block(node.body)
            case _:
                self.visit(node.test)
                self.one_of(node.body, node.orelse)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self.loop([node.target, *node.body], node.orelse)

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self.loop(node.body, node.orelse)

    def visit_Try(self, node: ast.Try) -> None:
        before = self.sure
        self.one_of(
            [*node.body, *node.orelse],
            *([handler, *handler.body] for handler in node.handlers),
        )
        after, self.sure = self.sure, before
        self.block(node.finalbody)
        self.sure |= after

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self.block([node.type])
        self.assign(node.name)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self.one_of(*([case.pattern, case.guard, *case.body] for case in node.cases), [])

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar) -> None:
        self.generic_visit(node)
        self.assign(node.name)

    def visit_MatchMapping(self, node: ast.MatchMapping) -> None:
        self.generic_visit(node)
        self.assign(node.rest)

    def visit_FunctionDef(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    ) -> None:
        later = self.scope(ast.Module([node], []))
        self.deferred.setdefault(node.name, set()).update(later)
        self.assign(node.name)
        if not _NON_CALLING.issuperset(map(_last_name, node.decorator_list)):
            self.read(node.name)

    def visit_Lambda(self, node: ast.expr) -> None:
        for name in sorted(self.scope(ast.Expression(node))):
            self.read(name, deferred=True)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        if _last_name(node) in bytecode.BY_STRING:
            texts = (argument.value for argument in node.args if isinstance(argument, ast.Constant))
            for name in bytecode.identifiers(texts):
                self.read(name, certain=False)

    visit_AsyncFor = visit_For
    visit_TryStar = visit_Try  # type: ignore[assignment,unused-ignore]
    visit_MatchStar = visit_MatchAs
    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_Lambda


def _split_by_run_time(code: CodeType) -> tuple[list[CodeType], list[CodeType]]:
    """Returns the code that runs along with this code, and the code that runs only when called."""
    now, later = [code], list[CodeType]()
    for inner in code.co_consts:
        if not isinstance(inner, CodeType):
            continue
        # The flag is set for a function, and not for the body of a class.
        if inner.co_flags & CO_OPTIMIZED and inner.co_name not in _COMPREHENSIONS:
            later += bytecode.nested(inner)
        else:
            inner_now, inner_later = _split_by_run_time(inner)
            now += inner_now
            later += inner_later
    return now, later


def _last_name(node: ast.expr) -> str:
    """Returns `no_grad` for `torch.no_grad()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")
