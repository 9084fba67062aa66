"""Reads `--hosts`: names, or a hostfile as DeepSpeed and Open MPI have it."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path

from nblaunch.errors import OptionError

_NAME = r"ssh://[\w.@:%\[\]-]+|(?:[\w.][\w.@-]*@)?(?:\w[\w.+-]*|[\da-f]*:[\da-f]*:[\w:.%]*)"
_LINE = re.compile(
    rf"(?P<name>{_NAME})(?:\s+slots\s*=\s*(?P<slots>0*[1-9]\d*))?(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.IGNORECASE | re.ASCII,
)
_PORTS = "A port belongs in ~/.ssh/config, or in ssh://host:port."


def read_hosts(given: Sequence[str], folder: str) -> dict[str, int | None]:
    """Each host, in order, and its slots where a hostfile gives them."""
    path = Path(folder, os.path.expanduser(given[0]))
    if len(given) == 1 and os.path.isfile(path):
        try:
            return _parse(_decode(path.read_bytes()), given[0])
        except OSError as error:
            raise OptionError(f"Cannot read the hostfile {path}: {error.strerror}.") from None
    for name in given:
        if not re.fullmatch(_NAME, name, _LINE.flags):
            hint = _PORTS if ":" in name else "Give names such as a,b, or one file."
            raise OptionError(f"--hosts: {name} is neither a host's name nor a file. {hint}")
    return dict.fromkeys(given)


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _parse(text: str, label: str) -> dict[str, int | None]:
    hosts: dict[str, int | None] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (entry := " ".join(line.partition("#")[0].strip("\ufeff\x1a").split())):
            continue
        where = f"{label}, line {number}"
        if not (match := _LINE.fullmatch(entry)):
            hint = f" {_PORTS}" if ":" in entry else ""
            raise OptionError(
                f"{where}: cannot read {entry[:80]!r}. Write `host` or `host slots=8`.{hint}"
            )
        if match["name"] in hosts:
            raise OptionError(
                f"{where}: {match['name']} is listed twice. Use one line, with slots=."
            )
        hosts[match["name"]] = int(match["slots"]) if match["slots"] else None
    if not hosts:
        raise OptionError(f"{label} lists no host. Write a line such as `host slots=8` for each.")
    return hosts
