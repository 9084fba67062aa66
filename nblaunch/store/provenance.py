"""What made a job: its files, packages and commit. `compat.overlay` reads the files' record."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nblaunch.compat import overlay
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import bytes_of, read_record

_MOST_NAMES = 8


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """provenance.json. The launching process writes it last, so its time is that of the record."""

    packages: dict[str, str] = field(default_factory=dict)  # empty if only a rank can know them
    commit: str | None = None
    notices: tuple[tuple[str, str], ...] = ()  # kinds and messages


@dataclass(frozen=True)
class RecordedFile:
    text: str  # with `${VARIABLE}` for each secret
    sha256: str = ""  # of the real file
    secrets: Sequence[str] = ()  # those variables


@dataclass(frozen=True, kw_only=True)
class CodeRecord:
    """The record of the launch, with what the job has added to it."""

    root: str  # the job's working folder
    files: dict[str, RecordedFile]  # by their paths from there
    packages: dict[str, str]
    commit: str | None
    diff: str | None  # masked


def provenance_of(run: RunFolder) -> Provenance | None:
    """None for a job of a release that kept no record."""
    return read_record(run.provenance_file, Provenance)


def read_code_record(run: RunFolder) -> CodeRecord | None:
    provenance = provenance_of(run)
    entries = list(overlay.read_lines(run.sources, *run.added_sources_files()))
    if not provenance or not entries:
        return None
    seen = [entry["packages"] for entry in entries if "packages" in entry]
    return CodeRecord(
        root=entries[0]["root"],
        files={
            name: RecordedFile(
                e["data"].decode(errors="surrogateescape"), e["sha256"], e["secrets"]
            )
            for name, e in sorted(overlay.file_entries(entries).items())
        },
        packages=seen[-1] if seen else provenance.packages,
        commit=provenance.commit,
        diff=bytes_of(run.git_diff).decode(errors="replace") if run.git_diff.exists() else None,
    )


def name_of(path: str, root: str) -> str:
    """A file's name in a record."""
    return path[len(root) + 1 :] if path.startswith(f"{root}/") else os.path.relpath(path, root)


def listed(names: Iterable[str]) -> str:
    first, rest = (ordered := sorted(names))[:_MOST_NAMES], ordered[_MOST_NAMES:]
    return ", ".join(first) + (f" and {len(rest):,} more" if rest else "")


def changed_versions(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {old[name]} → {new[name]}" for name in old if new.get(name, old[name]) != old[name]
    ]
