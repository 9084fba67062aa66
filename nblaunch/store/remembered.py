"""Records that NBLAUNCH_HOME keeps between launches, each under a key. Any may be deleted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from nblaunch.store.folder import home
from nblaunch.store.records import FORMAT
from nblaunch.system.files import read_record, write_record


class Versioned(Protocol):
    @property
    def format(self) -> int: ...


T = TypeVar("T", bound=Versioned)


@dataclass(frozen=True)
class Remembered(Generic[T]):
    folder: str
    kind: type[T]

    def load(self, key: str) -> T:
        """An empty record if there is none, or if it is damaged or of a newer format."""
        saved = read_record(self._path(key), self.kind)
        return saved if saved and saved.format <= FORMAT else self.kind()

    def save(self, key: str, record: T) -> None:
        self._path(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(self._path(key), record)

    def _path(self, key: str) -> Path:
        return home() / self.folder / f"{key}.json"
