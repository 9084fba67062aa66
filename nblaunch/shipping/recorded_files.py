"""A user's file as a record has it: with a variable in the place of each secret.

The job's processes have those variables in their environment, which is never saved.
"""

import functools
import hashlib
import json
import re
from dataclasses import dataclass

from nblaunch.shipping.references import language_of
from nblaunch.spec.secrets import SHORTEST, secrets_in_file, variable_of

known_values: dict[str, str] = {}  # by variable: each secret that this process has taken out


@dataclass(frozen=True)
class MaskedFile:
    line: bytes  # of the record
    sha256: str  # of the real file
    secrets: dict[str, str]  # by variable


@functools.lru_cache(maxsize=8192)  # a relaunch has nearly the same files
def masked_file(name: str, data: bytes, known: frozenset[str]) -> MaskedFile:
    """`known` are the secrets of the job and its environment."""
    text, sha256 = data.decode(errors="surrogateescape"), hashlib.sha256(data).hexdigest()
    found = {
        *secrets_in_file(text, language_of(name) == "python"),
        *filter(text.__contains__, known),
    }
    values = sorted(
        (v for v in found if len(v) >= SHORTEST and "\0" not in v), key=len, reverse=True
    )
    secrets: dict[str, str] = {}

    def replace(secret: re.Match[str]) -> str:
        secrets[variable := variable_of(secret[0])] = secret[0]
        return f"${{{variable}}}"

    if values:
        text = re.sub("|".join(map(re.escape, values)), replace, text)
    known_values.update(secrets)
    entry = {"name": name, "sha256": sha256, "secrets": sorted(secrets), "text": text}
    return MaskedFile(f"{json.dumps(entry)}\n".encode(), sha256, secrets)
