"""Records what a job is made of when it is launched: files, packages and the git commit."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nblaunch.compat import overlay
from nblaunch.planning.sources import find_sources, packages_of
from nblaunch.shipping.recorded_files import MaskedFile, masked_file
from nblaunch.shipping.source_files import MAX_FILE_BYTES
from nblaunch.shipping.source_search import MAX_BYTES, MAX_FILES
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder
from nblaunch.store.provenance import CodeRecord, Provenance, changed_versions, listed, name_of
from nblaunch.system import git
from nblaunch.system.blobs import write_shared
from nblaunch.system.files import write_record, write_text

_TOO_LARGE = (
    "These files are not recorded, so the job reads them as they are when it needs them: {}. "
    f"A record holds {MAX_FILES:,} files of up to {MAX_FILE_BYTES >> 20} MB, and "
    f"{MAX_BYTES >> 20} MB in all."
)
_NO_DIFF = (
    "The uncommitted changes are not recorded, since git's diff is larger than "
    f"{git.MAX_DIFF_BYTES >> 20} MB or took more than {git.TIMEOUT:g} s. The job's own files are."
)


@dataclass(frozen=True)
class Origin:
    """The job that a new one repeats."""

    id: str
    record: CodeRecord
    variables: Mapping[str, str]  # that serve its files, secrets included; none for today's files

    @property
    def exact(self) -> bool:
        return bool(self.variables)


@contextlib.contextmanager
def recording(
    spec: Spec,
    plan: Plan,
    run: RunFolder,
    environ: Mapping[str, str],
    origin: Origin | None,
    others: Sequence[tuple[Spec, Plan]] = (),
) -> Iterator[dict[str, str]]:
    """Around the shipping of the code, which git need not wait for.

    After the block, the dict has the variables that give the job the secrets of its files. `others`
    are further jobs that the record is for, as the points of a sweep are.
    """
    variables: dict[str, str] = {}
    jobs = [(spec, plan), *others]
    secrets = frozenset(secret for each, _ in jobs for secret in known_secrets(each, environ))
    with _asking_git(plan, origin) as checkout_of:
        yield variables
        root = os.path.realpath(plan.cwd)
        # Those of an exact rerun, or of the export that launches this.
        contents, too_large = dict(overlay.Overlay(environ).files), set()
        known = {os.path.normpath(os.path.join(root, name)) for name in contents}
        for job in jobs:
            search = find_sources(*job, run.code, environ, known)
            contents |= {name_of(path, root): file.data for path, file in search.files.items()}
            known.update(search.files)
            too_large |= search.too_large
        files = {name: masked_file(name, data, secrets) for name, data in contents.items()}
        for file in files.values():
            variables.update(file.secrets)
        _write_files(run.sources, root, files)
        packages = packages_of(spec, plan, environ)
        notices = [("code-changed", text) for text in _changes(origin, root, files, packages)]
        if too_large:
            names = listed(name_of(path, root) for path in too_large)
            notices.append(("not-recorded", _TOO_LARGE.format(names)))
        checkout = checkout_of()
    if checkout and checkout.diff is None:
        notices.append(("not-recorded", _NO_DIFF))
    elif checkout:
        write_text(run.git_diff, _masked(checkout.diff, secrets.union(variables.values())))
    commit = checkout.commit if checkout else None
    provenance = Provenance(packages=packages, commit=commit, notices=tuple(notices))
    write_record(run.provenance_file, provenance)


def _asking_git(
    plan: Plan, origin: Origin | None
) -> contextlib.AbstractContextManager[Callable[[], git.Checkout | None]]:
    if origin and origin.exact:
        commit, diff = origin.record.commit, origin.record.diff
        return contextlib.nullcontext(lambda: git.Checkout(commit, diff) if commit else None)
    return git.asking(plan.cwd)


def _write_files(record: Path, root: str, files: Mapping[str, MaskedFile]) -> None:
    first = f"{json.dumps({'root': root})}\n".encode()
    data = memoryview(b"".join([first, *(file.line for file in files.values())]))
    record.unlink(missing_ok=True)
    write_shared(record, len(data), lambda: [data])


def _changes(
    origin: Origin | None, root: str, files: Mapping[str, MaskedFile], packages: Mapping[str, str]
) -> Iterator[str]:
    if origin is None:
        return
    old = {name: file.sha256 for name, file in origin.record.files.items()}
    changed = [name for name, file in files.items() if name in old and old[name] != file.sha256]
    gone = (name for name in old.keys() - files if not os.path.exists(os.path.join(root, name)))
    if names := [*changed, *(f"{name} (deleted)" for name in gone)]:
        yield (
            f"These files have changed since job {origin.id}, and today's are run: "
            f"{listed(names)}. Its rerun(exact=True) runs them as they were."
        )
    if versions := changed_versions(origin.record.packages, packages):
        yield (
            f"These packages have changed since job {origin.id}: {listed(versions)}. "
            "Its export has a requirements.txt with the versions that it had."
        )


@functools.lru_cache(maxsize=1)  # a relaunch seldom has another diff
def _masked(diff: str, secrets: frozenset[str]) -> str:
    return Masker(secrets)(diff)
