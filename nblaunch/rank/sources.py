"""Has a rank run the job's recorded files, and completes the record with what the rank finds."""

import contextlib
import json
import os
import sys
from pathlib import Path

from nblaunch.compat import overlay
from nblaunch.integrations.context import RankContext
from nblaunch.shipping.recorded_files import masked_file
from nblaunch.shipping.search_path import is_installed
from nblaunch.shipping.source_files import MAX_FILE_BYTES
from nblaunch.shipping.source_search import MAX_FILES
from nblaunch.spec.secrets import secrets_in
from nblaunch.store.events import Note, Noticed, report
from nblaunch.store.folder import RunFolder
from nblaunch.store.provenance import changed_versions, listed, name_of, provenance_of
from nblaunch.system.files import append_line, bytes_of, stat_of
from nblaunch.system.packages import installed_packages

_OWN_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_imported: dict[str, int] = {}  # a hash of each of the user's modules, by its path


def follow_record(run: RunFolder, context: RankContext) -> None:
    """A group's rank calls it again for each cell."""
    if not (provenance := provenance_of(run)):
        return
    files = overlay.install()
    if overlay.RECORD not in os.environ:  # below a bash script
        files.load({**os.environ, overlay.RECORD: str(run.sources)}, serves=False)
    watch = _ImportWatch(run, files, context)
    files.on_import, files.on_difference = watch.on_import, watch.on_difference
    if context.rank == 0:
        _check_packages(provenance.packages)


def switch_record(run: RunFolder, context: RankContext) -> None:
    """For a group's next cell, which cannot import a module again."""
    os.environ.update(run.source_variables(os.environ[overlay.ROOT], node=0))
    (files := overlay.install()).load(os.environ)
    follow_record(run, context)
    recorded = {path: files.recorded(path) for path in _imported}
    if old := [
        p for p, data in recorded.items() if data is not None and hash(data) != _imported[p]
    ]:
        text = (
            "The group's ranks imported these modules before they were changed, and go on with "
            f"the old code: {listed(name_of(path, _root()) for path in old)}. Stop the group, and "
            "run its cells again."
        )
        report(Noticed("code-changed", text))


class _ImportWatch:
    def __init__(self, run: RunFolder, files: overlay.Overlay, context: RankContext) -> None:
        self._files, self._adds = files, context.local_rank == 0
        self._secrets = frozenset(secrets_in({**os.environ, **context.params}).values())
        self._launched = stat_of(run.provenance_file).st_mtime
        self._others = tuple(f"{folder}/" for folder in (_OWN_PACKAGE, run.path.parent))
        self._noted: set[str] = set()

    def on_difference(self, name: str) -> None:
        if name not in self._noted:
            self._noted.add(name)
            report(
                Note(f"{name} has changed since it was recorded. The job uses the recorded one.")
            )

    def on_import(self, path: str) -> None:
        if "-packages/" in path or path.startswith(self._others) or is_installed(path):
            return
        path = overlay.canonical(path)
        if (data := self._files.recorded(path)) is None:
            data = bytes_of(path, MAX_FILE_BYTES + 1)
            self._add(path, name_of(path, _root()), data)
        _imported[path] = hash(data)

    def _add(self, path: str, name: str, data: bytes) -> None:
        """A module that the launch could not know of, such as one named only at run time."""
        if stat_of(path).st_ctime > self._launched:
            if any(part.startswith(".") for part in name.split(os.sep)):
                return  # a library has generated it, outside the job's folder or in a cache
            text = (
                f"{name} was not recorded at the launch, and has changed since. The job runs it "
                "as it is now. A module is recorded if an import statement names it."
            )
            report(Noticed("code-changed", text))
        is_small = len(data) <= MAX_FILE_BYTES and len(_imported) < MAX_FILES
        if self._adds and is_small and os.path.exists(path):
            _append(json.loads(masked_file(name, data, self._secrets).line))


def _check_packages(at_launch: dict[str, str]) -> None:
    packages = installed_packages(sys.path)
    if packages != at_launch:
        _append({"packages": packages})
    if versions := changed_versions(at_launch, packages):
        text = f"The job has other versions than were installed at its launch: {listed(versions)}."
        report(Noticed("code-changed", text))


def _append(entry: dict[str, object]) -> None:
    with contextlib.suppress(OSError):  # the supervisor reports a full disk
        append_line(Path(os.environ[overlay.ADDITIONS]), entry)


def _root() -> str:
    return os.path.realpath(os.environ[overlay.ROOT])
