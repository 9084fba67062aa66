"""A search by Optuna: its space, and the study that suggests its points and learns their ends."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nblaunch.errors import OptionError
from nblaunch.spec.masking import masked_value
from nblaunch.spec.options import Options
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.store.sweep import StoredSweep
from nblaunch.sweeps.grid import Grid, Values, is_distribution, listed_values, plain_value

if TYPE_CHECKING:
    from optuna import Trial

_FEWEST_RANDOM, _MOST_RANDOM = 4, 10  # the first trials are random: a third of them, within these


@dataclass(frozen=True, kw_only=True)
class Dimension:
    """What one key of a search may be: a range of numbers, or one of some choices."""

    distribution: str = ""  # of a range, in Optuna's JSON
    is_logarithmic: bool = False
    values: tuple[Any, ...]  # the choices, or some numbers of the range


def space_of(grid: Grid, base: Options) -> dict[str, Dimension]:
    if not find_spec("optuna"):
        raise OptionError("trials= needs Optuna. Run: pip install 'nblaunch[search]'")
    if not isinstance(grid, Mapping) or not grid:
        raise OptionError(
            "With trials=, the grid is a dict of lists or of Optuna's distributions. "
            "To run a list of points, leave out trials=."
        )
    return {key: _dimension(key, values, base) for key, values in grid.items()}


def samples_of(space: Mapping[str, Dimension]) -> list[Values]:
    """Points that together have each choice, and the ends of each range."""
    first = {key: dimension.values[0] for key, dimension in space.items()}
    return [first, *(first | {key: v} for key, each in space.items() for v in each.values[1:])]


def _dimension(key: str, values: Any, base: Options) -> Dimension:
    if not is_distribution(values) or hasattr(values, "choices"):
        choices = listed_values(key, getattr(values, "choices", values))
        return Dimension(values=tuple(plain_value(key, choice, base) for choice in choices))
    from optuna.distributions import distribution_to_json

    low, high = values.low, values.high
    inner = min(high, low + (values.step or (high - low) / math.pi))  # not a whole number
    for number in (low, inner, high):
        plain_value(key, number, base)  # it raises, as for a fraction of a batch size
    return Dimension(
        distribution=distribution_to_json(values),
        is_logarithmic=values.log,
        values=(inner, low, high),
    )


class Study:
    """In the sweep's process. Its storage is the journal in the sweep's folder."""

    def __init__(
        self, sweep: StoredSweep, space: Mapping[str, Dimension], seed: int | None, mask: Masker
    ) -> None:
        import optuna
        from optuna.distributions import CategoricalDistribution, json_to_distribution
        from optuna.storages.journal import JournalFileBackend, JournalStorage

        self._choices = {
            key: {_label(key, value, n, mask): value for n, value in enumerate(each.values)}
            for key, each in space.items()
            if not each.distribution
        }
        self._distributions = {
            key: json_to_distribution(each.distribution)
            if each.distribution
            else CategoricalDistribution(list(self._choices[key]))
            for key, each in space.items()
        }
        random = min(_MOST_RANDOM, max(_FEWEST_RANDOM, sweep.manifest.planned // 3))
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(sweep.folder.journal))),
            study_name=sweep.name,
            direction="minimize" if sweep.manifest.mode == "min" else "maximize",
            # With `constant_liar`, it keeps away from the trials that still run.
            sampler=optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=random, constant_liar=True
            ),
        )
        self._trials: dict[str, Trial] = {}  # the unfinished ones, by their job's id

    def ask(self, job_id: str) -> tuple[int, Values]:
        """The number of a new trial, and its values."""
        trial = self._trials[job_id] = self._study.ask(self._distributions)
        trial.set_user_attr("job", job_id)
        chosen, choices = trial.params, self._choices
        return trial.number, {
            key: choices[key][chosen[key]] if key in choices else chosen[key]
            for key in self._distributions
        }

    def tell(
        self, job_id: str, checks: Mapping[int, float], score: float | None, pruned: bool
    ) -> None:
        """A trial that has no score, and was not pruned, has failed."""
        from optuna.trial import TrialState

        trial = self._trials.pop(job_id)
        for step, value in checks.items():
            trial.report(value, step)
        if score is not None:
            self._study.tell(trial, score)
        else:
            self._study.tell(trial, state=TrialState.PRUNED if pruned else TrialState.FAIL)


def _label(key: str, value: Any, number: int, mask: Masker) -> Any:
    """What the journal has for a choice. It takes only simple values, and must have no secret."""
    shown = masked_value(key, value, mask)
    if MASK in str(shown):
        return f"{shown} #{number}"
    return shown if isinstance(shown, None | bool | int | float | str) else str(shown)
