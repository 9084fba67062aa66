"""The estimates that were made for one program and one set of options, in NBLAUNCH_HOME."""

from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.estimate import Estimate
from nblaunch.store.folder import home
from nblaunch.store.records import FORMAT
from nblaunch.system.files import read_record, write_record


@dataclass(frozen=True, kw_only=True)
class BatchEstimate:
    """An estimate, and the batch numbers of its plan. The program may have used others."""

    batch_size: int | None
    grad_accum: int | None
    global_batch_size: int | None
    estimate: Estimate
    has_given_memory: bool = False  # its device's memory is an option's, and not a GPU's own

    @property
    def numbers(self) -> tuple[int | None, ...]:
        return self.batch_size, self.grad_accum, self.global_batch_size


@dataclass(frozen=True, kw_only=True)
class SavedEstimates:
    format: int = FORMAT
    code: str = ""  # the digest of the code that they were made for
    estimates: tuple[BatchEstimate, ...] = ()


def load_estimates(key: str) -> SavedEstimates:
    saved = read_record(_path(key), SavedEstimates)
    return saved if saved and saved.format <= FORMAT else SavedEstimates()


def save_estimates(key: str, saved: SavedEstimates) -> None:
    _path(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_record(_path(key), saved)


def _path(key: str) -> Path:
    return home() / "estimates" / f"{key}.json"
