"""Reads the `CodeFacts` of a cell, a function or a script."""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from nblaunch.planning.own_values import option_of, own_values
from nblaunch.shipping import bytecode
from nblaunch.shipping.dataflow import analyze_cell
from nblaunch.shipping.imports import imported_names
from nblaunch.shipping.search_path import is_installed
from nblaunch.shipping.syntax import nodes_of, parse_statements
from nblaunch.shipping.variables import call_keywords, is_plain, literals
from nblaunch.spec.code import CodeFacts
from nblaunch.spec.secrets import fingerprint, is_secret_string, secret_strings, secrets_in

_WORDS = re.compile(
    r"TrainingArguments|Trainer\b|\b(?:Fabric|Accelerator|transformers|trl)\b|lightning|DataLoader"
    r"|\.accumulate\(|(?i:accum|grad_acc|optim)"
)
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_CONFIG = re.compile(r"\bnblaunch\s*\.\s*config\b|from nblaunch import [\s\w,(]*\bconfig\b")
_CONFIG_CALL = r"\bconfig\(\s*\)"
_MAX_DEFINITIONS = _MAX_CONFIG_KEYS = 200
_MAX_SHOWN = 60  # characters of a value


def read_cell(source: str, namespace: Mapping[str, Any]) -> CodeFacts:
    tree = _parse(source)
    usage = analyze_cell(tree)
    reached = _Reached()
    reached.add_names((read.name for read in usage.reads), namespace)
    earlier = {name: value for name, value in reached.plain.items() if name not in usage.assigns}
    return _facts(source, tree, reached, earlier, editable=True)


def read_function(function: Any, args: Sequence[Any]) -> CodeFacts:
    reached = _Reached()
    for value in (function, *args):
        reached.add("", value)
    source = reached.sources.pop(0) if reached.sources else ""
    arguments = call_keywords(function, args)
    return _facts(source, _parse(source), reached, reached.plain | arguments, editable=False)


@functools.lru_cache(maxsize=16)  # a panel plans again at each key
def read_script(source: str, editable: bool) -> CodeFacts:
    return _facts(source, _parse(source), _Reached(), {}, editable)


def with_modules(facts: CodeFacts, sources: Iterable[str]) -> CodeFacts:
    """Adds what the source of the user's own modules shows."""
    more = _from_text("\n".join(sources))
    return replace(
        facts,
        reads_config=facts.reads_config or more.reads_config,
        from_config=(*facts.from_config, *more.from_config),
        needs=(*facts.needs, *more.needs),
        words=(*facts.words, *more.words),
    )


class _Reached:
    """The definitions and values that some code leads to, by the globals that it reads."""

    def __init__(self) -> None:
        self.sources: list[str] = []
        self.plain: dict[str, Any] = {}  # the notebook's own
        self.objects: list[Any] = []
        self.hints: list[str] = []  # lines that stand for imports, and for code with no source
        self.read: set[str] = set()  # by functions, as are those that are written
        self.written: set[str] = set()
        self._seen: set[int] = set()

    def add_names(self, names: Iterable[str], namespace: Mapping[str, Any]) -> None:
        in_notebook = namespace.get("__name__", "__main__") == "__main__"
        for name in names:
            if name in namespace and not name.startswith("__"):
                if not is_plain(value := namespace[name]):
                    self.add(name, value)
                elif in_notebook:
                    self.plain[name] = value

    def add(self, name: str, value: Any) -> None:
        if id(value) in self._seen or len(self.sources) >= _MAX_DEFINITIONS:
            return
        self._seen.add(id(value))
        kind = type(value)
        if issubclass(kind, ModuleType):
            self.hints.append(f"import {value.__name__}")
        elif kind is FunctionType:
            self._add_function(value)
        elif issubclass(kind, type):
            self._add_class(value)
        elif kind is functools.partial:
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add("", part)
        elif (kind.__module__, kind.__name__) == ("nblaunch.rank.configuration", "Config"):
            self.hints.append(f"{name or 'cfg'} = nblaunch.config()")
        else:
            self.objects.append(value)
            self.add("", kind)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            self.hints.append(f"from {base.__module__} import {base.__name__}")
            for method in vars(base).values():
                if type(method) is FunctionType and not is_installed(method.__code__.co_filename):
                    self.add("", method)

    def _add_function(self, function: FunctionType) -> None:
        function = inspect.unwrap(function)
        module, code = str(function.__module__), getattr(function, "__code__", None)
        if module.startswith("nblaunch.") or code is None or is_installed(code.co_filename):
            package = module.partition(".")[0]
            self.hints.append(f"from {package} import {function.__name__}")
            return
        codes = list(bytecode.nested(code))
        try:
            self.sources.append(textwrap.dedent(inspect.getsource(function)))
        except (OSError, TypeError, SyntaxError):
            self.sources.append("")
            self.hints += (f"{name}()" for part in codes for name in part.co_names)
        self.written.update(bytecode.names_used(codes, bytecode.WRITES))
        self.read.update(names := list(bytecode.names_used(codes, bytecode.READS)))
        self.add_names(names, function.__globals__)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                self.add("", cell.cell_contents)


def _facts(
    source: str, tree: ast.Module, reached: _Reached, earlier: dict[str, Any], editable: bool
) -> CodeFacts:
    """`editable` says that a rank can change the literals in `source`."""
    uses = Counter((n.id, type(n.ctx)) for n in nodes_of(tree) if isinstance(n, ast.Name))
    trees = [tree, *map(_parse, reached.sources)]
    reads = {name for name, use in uses if use is ast.Load} | reached.read
    text = "\n".join([source, *reached.sources, *reached.hints])
    found = literals(tree) if editable else {}
    assigned = {name: each[0].value for name, each in found.items() if not each[0].is_keyword}
    variables = earlier | assigned
    # One that the code goes on to change is a counter, or the start of a curve of its own.
    counters = {
        n for n in variables if uses[n, ast.Store] > (n in assigned) or n in reached.written
    }
    unread = {name for name in assigned if name not in reads}
    variables = {
        name: value
        for name, value in variables.items()
        if name not in unread and not (name in counters and option_of(name))
    }
    settled = {name: value for name, value in variables.items() if name not in counters}
    shown = {n: value for n, value in settled.items() if _can_show(n, value, n in assigned)}
    return replace(
        _from_text(text),
        variables=dict.fromkeys(variables) | shown,
        keywords={
            name: all(literal.is_own for literal in each)
            for name, each in found.items()
            if each[0].is_keyword and name not in earlier
        },
        own=own_values(trees, reached.objects, settled),
        modules=tuple(sorted({*_imports([source, *reached.sources, *reached.hints])})),
        fingerprints=tuple(sorted(map(fingerprint, _secrets(text, earlier, reached.objects)))),
    )


def _secrets(text: str, variables: Mapping[str, Any], objects: Iterable[Any]) -> set[str]:
    """A small dict may be a config, with secrets among its values."""
    configs = (each for each in objects if type(each) is dict and len(each) <= _MAX_CONFIG_KEYS)
    pairs = (pair for values in (variables, *configs) for pair in values.items())
    named = (v for k, v in pairs if type(k) is type(v) is str and is_secret_string(k, v))
    return {*named, *secret_strings(text)}


def _from_text(text: str) -> CodeFacts:
    text = _COMMENT.sub("", text)
    reads = bool(_CONFIG.search(text) or ("nblaunch" in text and re.search(_CONFIG_CALL, text)))
    holders = {"cfg", *re.findall(rf"(\w+)\s*=\s*(?:\w+\.)?{_CONFIG_CALL}", text)}
    attribute = rf"(?:\b(?:{'|'.join(holders)})|{_CONFIG_CALL})\.(\w+)"
    used = set(re.findall(attribute, text) if reads else ())
    tested = re.findall(rf"{attribute}\s+(?:or|is|if|and)\b", text)
    tested += re.findall(rf"\bif\s+(?:not\s+)?{attribute}", text)
    tested += ["scheduler"] if re.search(r"\.scheduler\([^(),]*,", text) else []
    words = {word.lower() for word in _WORDS.findall(text)}
    return CodeFacts(
        reads_config=reads,
        from_config=tuple(sorted(used)),
        needs=tuple(sorted(used.difference(tested))),
        words=tuple(sorted(words)),
    )


def _imports(sources: Iterable[str]) -> Iterator[str]:
    for source in sources:
        yield from (name for name in imported_names(source) if name[:1].isalpha())


def _can_show(name: str, value: Any, in_source: bool) -> bool:
    """Text from an earlier cell may be a secret of any shape, and the facts are saved."""
    has_text = "'" in repr(value) or '"' in repr(value)
    is_safe = not secrets_in({name: value}) and (in_source or not has_text)
    return is_safe and len(repr(value)) <= _MAX_SHOWN


def _parse(source: str) -> ast.Module:
    return ast.Module(parse_statements(source) or [], [])
