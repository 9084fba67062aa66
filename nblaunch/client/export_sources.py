"""The recorded files and packages in an export, without their secrets."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from nblaunch.compat import overlay
from nblaunch.shipping.references import language_of
from nblaunch.shipping.standalone import MODULES, SecretVariable, source_without_secrets
from nblaunch.spec.masking import masked_config
from nblaunch.spec.secrets import MASK, PLACEHOLDER, Masker
from nblaunch.spec.shellwords import Quoter
from nblaunch.store.provenance import CodeRecord

RECORD, HOOK, _SOURCES = "sources.jsonl", "hook", "sources"


class ExportedSources:
    """Files below `module_roots` go to modules/, where an exported cell imports them from."""

    def __init__(self, record: CodeRecord, module_roots: Sequence[Path]) -> None:
        self._record, self._module_roots = record, [root.resolve() for root in module_roots]
        self._paths = {
            name: Path(os.path.normpath(f"{record.root}/{name}")) for name in record.files
        }
        others = (path.parent for path in self._paths.values() if not self._as_module(path))
        self._top = os.path.commonpath([record.root, *others])

    @property
    def workdir(self) -> str:
        """The job's working folder within the export."""
        return str(Path(_SOURCES, os.path.relpath(self._record.root, self._top)))

    def write(self, folder: Path, mask: Masker, hide: SecretVariable, quote: Quoter) -> None:
        entries: list[dict[str, object]] = [{"root": self._record.root}]
        for name, path in self._paths.items():
            text = self._record.files[name].text
            secrets: list[str] = []
            if (language := language_of(name)) == "python":
                text = PLACEHOLDER.sub(MASK, source_without_secrets(text, hide, mask))
            elif language == "config":
                text, secrets = quote.template(masked_config(PLACEHOLDER.sub(MASK, text), mask))
            else:
                text = quote.script(mask(PLACEHOLDER.sub(MASK, text)))
            copy = self._as_module(path) or Path(_SOURCES, path.relative_to(self._top))
            (folder / copy).parent.mkdir(parents=True, exist_ok=True)
            (folder / copy).write_bytes(text.encode(errors="surrogateescape"))
            entries.append({"name": name, "copy": str(copy), "secrets": secrets})
        if self._paths:
            (folder / RECORD).write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
        self._write_versions(folder, mask)

    def write_hook(self, folder: Path) -> None:
        """For an export that runs without nblaunch's own start-up hook."""
        (folder / HOOK).mkdir()
        shutil.copyfile(overlay.__file__, folder / HOOK / "sitecustomize.py")

    def _write_versions(self, folder: Path, mask: Masker) -> None:
        record = self._record
        lines = [f"{name}=={version}\n" for name, version in record.packages.items()]
        title = "The packages that the job had." if lines else "The job's packages are not known."
        commit = f"# Its git commit was {record.commit}.\n" if record.commit else ""
        (folder / "requirements.txt").write_text("".join([f"# {title}\n", commit, *lines]))
        if record.diff:
            (folder / "git.diff").write_text(mask(record.diff), encoding="utf-8")

    def _as_module(self, path: Path) -> Path | None:
        roots = [root for root in self._module_roots if path.is_relative_to(root)]
        if path.suffix != ".py" or not roots:
            return None
        return MODULES / path.relative_to(max(roots, key=lambda root: len(root.parts)))
