"""The script's own log: what it prints, without the ranks' lines that it only repeats."""

import collections
import os
import re
import select
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path

from nblaunch.backends.shell.failures import BASH_ERROR
from nblaunch.spec.secrets import fingerprint, secrets_in_words
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.system.files import append_line, open_for_append, write_all
from nblaunch.system.log import log_failure

LONGEST_LINE = 1 << 16
_REMEMBERED = 100_000  # lines, at the least
_PAUSE = 0.3  # after which an unfinished line is taken as it is
_TRACED = re.compile(r"^\++ .*", re.MULTILINE)


def checksums(data: bytes) -> list[int]:
    return [zlib.crc32(line) for line in data.splitlines()]


def split_unfinished(data: bytes) -> tuple[bytes, bytes]:
    """The complete lines, including a progress bar's redraws, and the rest."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    return (data, b"") if len(data) - end > LONGEST_LINE else (data[:end], data[end:])


class Echoes:
    """Lines that a call gave to the script's pipe or file, and that `tee` or `tail` may print."""

    def __init__(self) -> None:
        self._new: collections.Counter[int] = collections.Counter()
        self._old: collections.Counter[int] = collections.Counter()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._new or self._old)

    def expect(self, keys: Iterable[int]) -> None:
        with self._lock:
            if len(self._new) > _REMEMBERED:
                self._old, self._new = self._new, collections.Counter()
            self._new.update(keys)

    def without(self, data: bytes) -> bytes:
        with self._lock:
            lines = zip(data.splitlines(keepends=True), checksums(data), strict=True)
            return b"".join(line for line, key in lines if not self._take(key))

    def _take(self, key: int) -> bool:
        for counts in (self._old, self._new):
            if key in counts:
                counts[key] -= 1
                if not counts[key]:
                    del counts[key]
                return True
        return False


class ScriptSecrets:
    """Records the fingerprints of secrets that only show while the script runs."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: set[str] = set()

    def add(self, values: Iterable[str]) -> None:
        if new := {fingerprint(value) for value in values} - self._known:
            self._known |= new
            with log_failure("record the fingerprints of secrets"):
                append_line(self._path, {"fingerprints": sorted(new)})

    def search(self, texts: Iterable[str]) -> None:
        self.add(value for _, _, value in secrets_in_words([f" {text}" for text in texts]))


class ScriptOutput:
    """Copies a pipe to the log. The script never gets the file: `> /dev/stderr` would empty it."""

    def __init__(self, run: RunFolder, stream: str, secrets: ScriptSecrets) -> None:
        self.echoes, self.secrets = Echoes(), secrets
        self._errors: collections.deque[str] = collections.deque(maxlen=5)
        self._run, self._log = run, open_for_append(run.log(stream))
        self._reader, self.writer = os.pipe()
        stat = os.fstat(self.writer)
        self.identity = stat.st_dev, stat.st_ino
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take_errors(self) -> list[str]:
        """The last few errors that bash itself has printed since the previous call."""
        return [self._errors.popleft() for _ in range(len(self._errors))]

    def finish(self) -> None:
        self._thread.join(2)

    def _copy(self) -> None:
        rest = b""
        while True:
            if rest and not select.select([self._reader], [], [], _PAUSE)[0]:
                lines, rest = rest, b""
            elif data := os.read(self._reader, LONGEST_LINE):
                lines, rest = split_unfinished(rest + data)
            else:
                self._write(rest)
                return
            self._write(lines)

    def _write(self, data: bytes) -> None:
        data = self.echoes.without(data) if self.echoes else data
        text = data.decode(errors="replace")
        self.secrets.search(_TRACED.findall(text))
        if ": line " in text:
            self._errors.extend(match[0] for match in BASH_ERROR.finditer(text))
        try:
            write_all(self._log, data)
        except OSError as error:  # a full disk must not block the script
            record_loss(self._run, "logs", error.errno)
