"""The diff between what jobs were made of: code, function arguments, files and packages."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from nblaunch.shipping.contents import shipped_text
from nblaunch.spec.secrets import MASK, PLACEHOLDER
from nblaunch.store.job import StoredJob
from nblaunch.store.provenance import read_code_record

_CODE, _ARGUMENTS, _PACKAGES = "", "arguments", "packages"


def code_diff(jobs: Sequence[StoredJob]) -> str:
    """A unified diff of each part, from the first job's version to each other version."""
    same_function = len({job.manifest.spec.target.source for job in jobs}) == 1
    first, *others = (_Parts(job, same_function) for job in jobs)
    lines: list[str] = []
    shown: set[tuple[str, str]] = set()
    for other in others:
        for name in first.comparable_with(other):
            old, new = first.texts.get(name, ""), other.texts.get(name, "")
            if old != new and (name, new) not in shown:
                shown.add((name, new))
                lines += _diff(name, first, other)
    return "\n".join(lines)


class _Parts:
    def __init__(self, job: StoredJob, same_function: bool) -> None:
        self.job, self._record = job, read_code_record(job.run)
        self._target = job.manifest.spec.target
        # Other functions have other definitions behind them, which would only bury the difference.
        self._with_definitions = same_function or self._target.form != "function"

    @cached_property
    def texts(self) -> dict[str, str]:
        is_shipped = self._with_definitions and self.job.run.code.exists()
        texts = {
            _CODE: shipped_text(self.job.run.code) if is_shipped else self._target.source or "",
            _ARGUMENTS: _lines(self._target.arguments, " = "),
        }
        if self._record:
            files = self._record.files
            texts |= {name: file.text for name, file in files.items()}
            texts[_PACKAGES] = _lines(self._record.packages, "==")
        return texts

    def comparable_with(self, other: "_Parts") -> list[str]:
        """What one job has no record of is unknown, and not different."""
        if not (self._record and other._record):
            return [_CODE, _ARGUMENTS]
        files = sorted({*self._record.files, *other._record.files})
        have_packages = self._record.packages and other._record.packages
        return [_CODE, _ARGUMENTS, *files, *([_PACKAGES] if have_packages else [])]

    def title(self, name: str) -> str:
        return self.job.mask(f"{self.job.name} ({self.job.id}) {name}".rstrip())

    def masked_lines(self, name: str) -> list[str]:
        text = self.texts.get(name, "").encode(errors="replace").decode()
        return self.job.mask(PLACEHOLDER.sub(MASK, text)).splitlines()


def _diff(name: str, old: _Parts, new: _Parts) -> Iterator[str]:
    before, after = old.masked_lines(name), new.masked_lines(name)
    if before == after:
        yield from (f"--- {old.title(name)}", f"+++ {new.title(name)}")
        yield "@@ Only a secret, or the line endings, differ. @@"
    context = 0 if name == _PACKAGES else 1
    titles = old.title(name), new.title(name)
    yield from difflib.unified_diff(before, after, *titles, lineterm="", n=context)


def _lines(values: Mapping[str, str], between: str) -> str:
    return "".join(f"{name}{between}{value}\n" for name, value in values.items())
