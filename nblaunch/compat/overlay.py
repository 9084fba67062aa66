"""Makes this Python read a job's recorded files, under their own paths, in place of today's.

It imports only the standard library, since an export carries a copy as its `sitecustomize`.

A record is a file of JSON lines. `root` names the job's working folder, and each `name` is a path
from there. With the name comes the file's `text`, or the path of a `copy` from the record's folder.
In either, each `${VARIABLE}` of `secrets` is filled in. `written` marks a file as the job's output.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import json
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, decode_source, spec_from_file_location
from types import CodeType, TracebackType
from typing import Any, NoReturn

RECORD = "NBLAUNCH_SOURCES"  # the record of the launch
ADDITIONS = "NBLAUNCH_SOURCES_ADDED"  # the record to which the running job adds
ROOT = "NBLAUNCH_SOURCES_ROOT"  # the working folder, which may be another than the record's
VARIABLES = (RECORD, ADDITIONS, ROOT)

_open, _stat, _get_code = io.open, os.stat, SourceFileLoader.get_code

_installed: Overlay | None = None


def read_lines(*records: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The entries of the records that exist. That of a file has its contents as `data`."""
    for record in records:
        for line in (_contents(record) or b"").split(b"\n")[:-1]:
            try:
                entry = json.loads(line)
            except ValueError:  # the disk was full
                continue
            if "text" in entry:
                entry["data"] = entry.pop("text").encode(errors="surrogateescape")
            elif "copy" in entry:
                with _open(os.path.join(os.path.dirname(record), entry["copy"]), "rb") as file:
                    entry["data"] = file.read()
            yield entry


def file_entries(entries: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The first entry of each file by its name, unless the job has written to the file."""
    written = {entry["name"] for entry in entries if entry.get("written")}
    files: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if "data" in entry and entry["name"] not in written:
            files.setdefault(entry["name"], entry)
    return files


def canonical(path: str) -> str:
    """The one spelling of a file's path. A link to a file stays a file of its own."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


class Overlay:
    """Serves the record that the environment names, if any."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.on_import: Callable[[str], None] = lambda path: None  # of any file, before it is read
        self.on_difference: Callable[[str], None] = lambda name: None  # a recorded file is used
        self._thread: int | None = None  # the only one that is served, if any
        self.load(environ)

    def load(self, environ: Mapping[str, str], serves: bool = True) -> None:
        """Without `serves`, it only marks the recorded files that the job writes to."""
        self._additions, self._serves = environ.get(ADDITIONS, ""), serves
        entries = list(read_lines(environ[RECORD], self._additions)) if RECORD in environ else []
        roots = [entries[0]["root"], environ[ROOT]] if entries else []
        self.files = {  # by name. One whose secrets this process lacks cannot be served
            name: _with_secrets(entry["data"], entry["secrets"], environ)
            for name, entry in file_entries(entries).items()
            if all(variable in environ for variable in entry["secrets"])
        }
        self._files = {
            os.path.normpath(os.path.join(root, name)): (name, data)
            for root in dict.fromkeys(map(os.path.realpath, roots))
            for name, data in self.files.items()
        }
        folders = set(map(os.path.dirname, self._files))
        self._folders = folders.union(*map(_parents, folders))
        self._basenames = set(map(os.path.basename, (*self._files, *self._folders)))

    def recorded(self, path: Any) -> bytes | None:
        found = self._files.get(self._key(path))
        return found[1] if found else None

    def differing(self) -> list[str]:
        """The names of the files that are no longer as they were recorded."""
        files = self._files.items()
        return sorted({name for path, (name, data) in files if _contents(path) != data})

    @contextlib.contextmanager
    def for_this_thread(self) -> Iterator[None]:
        """Serve `open` and `os.stat` for the time of the block, as a plan needs."""
        self._thread = threading.get_ident()
        with contextlib.ExitStack() as undo:
            if self.differing():
                for owner, name, replacement in self._replacements(with_stat=True):
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, replacement)
            yield

    def install(self) -> None:
        """Serve the whole process from now on."""
        some_deleted = not all(map(os.path.exists, self._files))
        for owner, name, replacement in self._replacements(with_stat=some_deleted):
            setattr(owner, name, replacement)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            with _OwnFramesHidden():
                if (data := self.before_running(loader.path)) is None:
                    return _get_code(loader, name)
                return loader.source_to_code(data, loader.path)  # with no .pyc, which is today's

        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
                self._mark_written(args[0])
            elif event == "os.rename":
                self._mark_written(args[1])
            elif event == "cpython.run_file" and (data := self.before_running(args[0])) is not None:
                _run_main(args[0], data)  # and exit, since Python reads its script without `open`

        vars(audit)["__cantrace__"] = True  # so that a debugger works in a script that it runs
        sys.addaudithook(audit)

    def open(self, file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        with _OwnFramesHidden():
            if set(mode) <= set("rbt") and (data := self._in_place_of(file)) is not None:
                keywords["opener"] = lambda *_: _descriptor_of(data)
            return _open(file, mode, *args, **keywords)

    def stat(self, path: Any, **keywords: Any) -> os.stat_result:
        with _OwnFramesHidden():
            try:
                return _stat(path, **keywords)
            except FileNotFoundError:
                if (key := self._key(path)) in self._folders:
                    return _stat(os.sep)
                if key not in self._files:
                    raise
            with _open(_descriptor_of(self._files[key][1])) as file:
                return _stat(file.fileno())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As `PathFinder`, as if the files that were deleted were still there."""
        tail = name.rpartition(".")[2]
        if not self._serves or self._basenames.isdisjoint((tail, f"{tail}.py")):
            return None
        entries = [entry for entry in (sys.path if path is None else path) if type(entry) is str]
        places = [os.path.join(os.path.abspath(entry), tail) for entry in entries]
        for index, place in enumerate(places):
            for file in (os.path.join(place, "__init__.py"), f"{place}.py"):
                if self.recorded(file) is not None:
                    earlier = PathFinder.find_spec(name, entries[:index])
                    is_hidden = earlier and earlier.origin
                    return earlier if is_hidden else spec_from_file_location(name, file)
        folders = [place for place in places if os.path.realpath(place) in self._folders]
        if not folders or PathFinder.find_spec(name, entries):
            return None
        spec = ModuleSpec(name, None, is_package=True)  # a package with no __init__.py
        spec.submodule_search_locations = folders
        return spec

    def before_running(self, path: str) -> bytes | None:
        """For a script or a module. Returns its recorded source, if the file has another now."""
        self.on_import(path)
        if (data := self.recorded(path)) is None:
            return None
        _drop_stale_bytecode(path)
        if self._serves:  # for tracebacks and `inspect`, after a later edit too
            with contextlib.suppress(SyntaxError, ValueError):  # compiling it reports that
                lines = io.StringIO(decode_source(data)).readlines()
                linecache.cache[path] = len(data), None, lines, path
        return self._in_place_of(path)

    def _in_place_of(self, path: Any) -> bytes | None:
        """The recorded contents of a file, if it has others now that the job did not write."""
        found = self._files.get(key := self._key(path))
        if not (self._serves and found) or _contents(key) == found[1]:
            return None
        if any(e.get("written") and e["name"] == found[0] for e in read_lines(self._additions)):
            return None
        self.on_difference(found[0])
        return found[1]

    def _mark_written(self, path: Any) -> None:
        """Before the job writes to a file, so that none of its processes reads the old one."""
        if found := self._files.pop(self._key(path), None):
            with contextlib.suppress(OSError), _open(self._additions, "a") as file:
                file.write(json.dumps({"name": found[0], "written": True}) + "\n")

    def _key(self, path: Any) -> str:
        """Empty for nearly every path that is not recorded, at little cost."""
        if self._thread not in (None, threading.get_ident()):
            return ""
        text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        return canonical(text) if os.path.basename(text) in self._basenames else ""

    def _replacements(self, with_stat: bool) -> Iterator[tuple[object, str, object]]:
        import _io
        import pathlib

        # pathlib has its own references to both in Python 3.10, and `io.open_code` calls _io's.
        accessor = getattr(pathlib, "_normal_accessor", None)
        for owner in filter(None, (builtins, io, _io, accessor)):
            yield owner, "open", self.open
        for owner in filter(None, (os, accessor) if with_stat else ()):
            yield owner, "stat", self.stat


def install() -> Overlay:
    """This process's overlay, which at first serves the record that the environment names."""
    global _installed
    if _installed is None:
        _installed = Overlay(os.environ)
        _installed.install()
    return _installed


class _OwnFramesHidden:
    """An error in the block has a traceback as if Python's own function had raised it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        if error:
            error.__traceback__ = _after_own_frames(trace)


def _after_own_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace


def _run_main(path: str, source: bytes) -> NoReturn:
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __loader__=SourceFileLoader("__main__", path), __cached__=None)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), namespace)
    except SystemExit:
        raise
    except BaseException as error:
        trace = _after_own_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
    sys.exit(0)


def _drop_stale_bytecode(source: str) -> None:
    """Python misses an edit within a second that keeps the size."""
    with contextlib.suppress(OSError):
        if _stat(cached := cache_from_source(source)).st_mtime_ns <= _stat(source).st_ctime_ns:
            os.unlink(cached)


def _contents(path: str | os.PathLike[str]) -> bytes | None:
    try:
        with _open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _descriptor_of(data: bytes) -> int:
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


def _with_secrets(data: bytes, variables: Sequence[str], environ: Mapping[str, str]) -> bytes:
    for name in variables:
        data = data.replace(f"${{{name}}}".encode(), os.fsencode(environ[name]))
    return data


def _parents(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


if __name__ == "sitecustomize":
    install()
