"""The points of a grid or of a list, and the options of each point."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.planning.routes import TRAINER
from nblaunch.spec.masking import masked_value
from nblaunch.spec.options import OPTIONS, Options, find, lookup, nearest
from nblaunch.spec.plan import Plan
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.spec.spec import Spec

MOST_POINTS = 10_000  # each has a run folder from the start

Values = dict[str, Any]  # of one point, by the grid's keys
Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]


def points_of(grid: Grid) -> list[Values]:
    if isinstance(grid, Mapping):
        axes = {key: listed_values(key, values) for key, values in grid.items()}
        _check_size(math.prod(map(len, axes.values())) if axes else 0)
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    points: list[Any] = list(itertools.islice(grid, MOST_POINTS + 1)) if _is_list(grid) else [grid]
    for point in points:
        if not isinstance(point, Mapping):
            raise OptionError(
                "The grid is a dict of lists, such as {'lr': [0.1, 0.2]}, or a list of dicts, such "
                f"as [{{'lr': 0.1}}, {{'lr': 0.2}}]. It has a {type(point).__name__}."
            )
    _check_size(len(points))
    return [dict(point) for point in points]


def listed_values(key: str, values: Any) -> list[Any]:
    if not (listed := list(values) if _is_list(values) else []):
        hint = " To search a distribution, give trials=." * is_distribution(values)
        raise OptionError(f"The grid's {key!r} needs a list of values, not {values!r}.{hint}")
    return listed


def is_distribution(values: Any) -> bool:
    return any(kind.__module__ == "optuna.distributions" for kind in type(values).__mro__)


def keys_of(points: Iterable[Values]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for point in points for key in point))


def shared_options(
    points: Sequence[Values], spec: Spec, make_plan: Callable[[Options], Plan], sweep_id: str
) -> Options:
    """Checks the points' keys, and returns the options that their values are added to."""
    base, keys = spec.options, keys_of(points)
    for key in keys:
        if not isinstance(key, str):
            raise OptionError(f"A key of the grid is a name, such as 'lr', not {key!r}.")
        if _is_param(key, base) and key not in base.params:
            value = next(point[key] for point in points if key in point)
            plan = make_plan(base.changed({"params": {key: value}}))
            if not _reaches_program(key, plan):
                raise _unknown_key(key, base, plan)
    routes = {} if base.output_dir else make_plan(base).routes or {}
    if any(routes.get(key) == TRAINER for key in keys):  # the points would share the code's folder
        return replace(base, output_dir=f"nblaunch-output/sweep-{sweep_id}")
    return base


def name_of(spec: Spec) -> str:
    """The sweep's name, with which the name of each point begins."""
    return spec.options.name or spec.target.entry.rpartition("/")[2]


def titles_of(points: Sequence[Values]) -> list[str]:
    """With a number where points would look the same, as they may differ only in a secret."""
    titles = [_title(point) for point in points]
    uses = Counter(titles)
    return [
        f"{title} #{number}".lstrip() if MASK in title or uses[title] > 1 or not title else title
        for number, title in enumerate(titles, 1)
    ]


def title_of_trial(point: Values, number: int) -> str:
    short = {key: f"{v:.3g}" if isinstance(v, float) else v for key, v in point.items()}
    return f"{_title(short)} #{number}"


def options_at(point: Values, title: str, spec: Spec) -> Options:
    base = spec.options
    params = {key: value for key, value in point.items() if _is_param(key, base)}
    chosen = base.changed({k: point[k] for k in point if k not in params})
    subfolder = title.replace("/", "-").replace(" ", "_").replace(MASK, "secret")
    folder = base.output_dir and f"{base.output_dir}/{subfolder}"
    return replace(
        chosen.updated({"params": params}),
        name=f"{name_of(spec)} {title}",
        wait=False,
        notify=(),  # the sweep sends one message for all
        output_dir=chosen.output_dir if "output_dir" in point else folder,
    )


def plain_value(key: str, value: Any, base: Options) -> Any:
    """As its option reads it, so that JSON can hold it."""
    if _is_param(key, base):
        return OPTIONS["params"].read({key: value})[key]
    return None if value is None else find(key, OPTIONS.values()).read(value)


def _is_list(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)


def _check_size(size: int) -> None:
    if not 0 < size <= MOST_POINTS:
        found = f"more than {MOST_POINTS:,}" if size else "no"
        raise OptionError(
            f"The grid has {found} points. A sweep takes 1 to {MOST_POINTS:,}."
            + " To try only some of them, give trials=." * bool(size)
        )


def _title(point: Values) -> str:
    return " ".join(f"{key}={masked_value(key, point[key], Masker())}" for key in point)


def _is_param(key: str, base: Options) -> bool:
    return key in base.params or not lookup(key, OPTIONS.values())


def _reaches_program(key: str, plan: Plan) -> bool:
    """Whether the program takes a key that is neither an option nor declared in `params=`."""
    by_rank = f"params.{key}" in RankConfig.from_env(plan.env).variables.values()
    return by_rank or f"params.{key}" in plan.carried


def _unknown_key(key: str, base: Options, plan: Plan) -> OptionError:
    near = nearest(key, [*OPTIONS, *base.params])
    advice = f"Did you mean {near!r}?" if near else f"Add params={{{key!r}: ...}}."
    of_plan = (p.message for p in plan.problems if p.option == "params" and key in p.message)
    message = f"The grid's key {key!r} is neither an option nor declared in params=."
    return OptionError(f"{message} {next(of_plan, advice)}")
