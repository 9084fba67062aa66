"""Finds the modules and the files that a text names: Python, a bash script or a config file."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from nblaunch.shipping.imports import scanned_imports

Language = Literal["python", "bash", "config"]

_LANGUAGES: dict[str, Language] = {
    "py": "python",
    **dict.fromkeys(("sh", "bash", "slurm", "sbatch"), "bash"),
    **dict.fromkeys(("yaml", "yml", "json", "toml", "ini", "cfg", "conf", "gin"), "config"),
}
_SUFFIX = re.compile(rf"\.(?i:{'|'.join(_LANGUAGES)})\b(?=(['\"]?))")
_LONGEST_NAME = 255
_JOIN = re.compile(r"""['"]\)?\s*[,/]\s*f?['"]""")  # of `join("a", "b")` or `Path("a") / "b"`
_PLACEHOLDER = re.compile(r"\$?\{[^{}]*\}|\$\w+|%[sd]")
_REDIRECTION = re.compile(r"""(?:>|\btee(?: -a)?)\s*['"]?[^\s'"]*$""")
_STRING = re.compile(r"""(?=['"]([\w./:-]{1,255})['"{])""")
_DOTTED = re.compile(r"\b[A-Za-z_]\w*(?:\.\w+)+")
# In a command line: `-m module`.
_RUN_AS_MODULE = re.compile(r"\s(?:-m|--module)[\s=]+([\w.]+)")
_IMPORTS_BY_NAME = ("import_module(", "__import__(", "spec_from_file_location(", "runpy.")
_HYDRA_FOLDER = re.compile(r"""(?:config_(?:path|dir)\s*=|hydra\.main\()\s*['"]([^'"\n]+)""")


@dataclass(frozen=True)
class References:
    modules: dict[str, list[str]]  # dotted names by their first part, which is "" if relative
    files: frozenset[str]  # in which `*` stands for a part that is known only at run time
    config_folders: tuple[str, ...] = ()
    path_entries: tuple[str, ...] = ()  # what it may add to sys.path, from its own folder
    imports_by_name: bool = False  # so any module may be meant


def language_of(name: str) -> Language | None:
    return _LANGUAGES.get(name.rpartition(".")[2].lower()) if "." in name else None


def references_in(text: str, language: Language) -> References:
    files = frozenset(_file_names(text, language))
    if language == "config":  # such as Hydra's `_target_`
        return References(_by_package(_DOTTED.findall(text)), files)
    if language == "bash":
        return References(
            _by_package([*scanned_imports(text), *_RUN_AS_MODULE.findall(text)]), files
        )
    by_name = any(call in text for call in _IMPORTS_BY_NAME)
    strings = [s.partition(":")[0] for s in _STRING.findall(text)] if by_name else []
    extending = re.findall(r"sys\.path\b.*", text)
    return References(
        modules=_by_package([*scanned_imports(text), *strings]),
        files=files,
        config_folders=tuple(_HYDRA_FOLDER.findall(text)) if "hydra" in text else (),
        path_entries=(*_STRING.findall("\n".join(extending)), ".", "..") if extending else (),
        imports_by_name=by_name,
    )


def _by_package(names: Iterable[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        grouped.setdefault(name.partition(".")[0], []).append(name)
    return grouped


def _file_names(text: str, language: Language) -> Iterator[str]:
    for match in _SUFFIX.finditer(text):
        before = text[max(0, match.start() - _LONGEST_NAME) : match.start()].rpartition("\n")[2]
        is_quoted = bool(match[1])
        if language == "python" and not is_quoted:  # a comment, or an attribute
            continue
        if language == "bash" and _REDIRECTION.search(before):  # the script's output
            continue
        before = _PLACEHOLDER.sub("*", _JOIN.sub("/", before))
        for separators in (r"""[\s'"=(,:]""", r"""['"]""")[: 1 + is_quoted]:
            parts = (re.split(separators, before)[-1] + match[0]).split("/")
            # `$ROOT/configs/a.yaml` may be any of its tails.
            tails = ("/".join(parts[start:]) for start in range(len(parts)))
            yield from (tail for tail in tails if "*" not in tail.rpartition("/")[0])
