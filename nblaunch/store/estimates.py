"""The estimates that were made for one program and one set of options, in NBLAUNCH_HOME."""

from dataclasses import dataclass

from nblaunch.spec.estimate import Estimate
from nblaunch.store.records import FORMAT
from nblaunch.store.remembered import Remembered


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


ESTIMATES = Remembered("estimates", SavedEstimates)
