"""`job.timing()`: each rank's step time as a table."""

import pandas

from nblaunch.store.job import StoredJob
from nblaunch.store.timing import read_timings

_COLUMNS = ["step", "data", "optimizer"]


def timing_table(job: StoredJob) -> pandas.DataFrame:
    """It has a row for each rank that has started, with NaN for what is not known."""
    timings = read_timings(job.run)
    medians = {rank: vars(timing.median) for rank, timing in timings.items() if timing.median}
    ranks = pandas.Index(sorted({*job.run.ranks(), *timings}), dtype="int64", name="rank")
    rows = [medians.get(rank, {}) for rank in ranks]
    return pandas.DataFrame(rows, index=ranks, columns=_COLUMNS, dtype=float)
