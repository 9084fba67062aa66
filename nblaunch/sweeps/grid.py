"""The options of each point of a grid."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.planning.routes import TRAINER
from nblaunch.spec.masking import masked_value
from nblaunch.spec.options import OPTIONS, Options, lookup, nearest
from nblaunch.spec.plan import Plan
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import new_run

MOST_POINTS = 256  # each waiting job is a process


def grid_options(
    grid: Mapping[str, Iterable[Any]], spec: Spec, make_plan: Callable[[Options], Plan]
) -> list[Options]:
    base, points = spec.options, _points(grid)
    for key, value in points[0].items():
        if _is_param(key, base) and key not in base.params:
            plan = make_plan(base.changed({"params": {key: value}}))
            if not _reaches_program(key, plan):
                raise _unknown_key(key, base, plan)
    routes = {} if base.output_dir else make_plan(base).routes or {}
    if any(routes.get(key) == TRAINER for key in grid):  # the points would share the code's folder
        base = replace(base, output_dir=f"nblaunch-output/sweep-{new_run().path.name}")
    return [_options_at(point, n, base, spec.target.entry) for n, point in enumerate(points, 1)]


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


def _points(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    axes = {}
    for key, values in grid.items():
        axes[key] = (
            [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
        )
        if not axes[key]:
            raise OptionError(f"The grid's {key!r} needs a list of values, not {values!r}.")
    size = math.prod(map(len, axes.values())) if axes else 0
    if not 0 < size <= MOST_POINTS:
        raise OptionError(f"The grid has {size} points. A sweep takes 1 to {MOST_POINTS}.")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _options_at(point: dict[str, Any], number: int, base: Options, entry: str) -> Options:
    params = {key: value for key, value in point.items() if _is_param(key, base)}
    chosen = base.changed({**{k: point[k] for k in point if k not in params}, "params": params})
    title = " ".join(f"{key}={masked_value(key, point[key], Masker())}" for key in point)
    title += f" #{number}" if MASK in title else ""  # points may differ only in a secret
    subfolder = title.replace("/", "-").replace(" ", "_").replace(MASK, "secret")
    folder = base.output_dir and f"{base.output_dir}/{subfolder}"
    name = f"{base.name or entry.rpartition('/')[2]} {title}"
    return replace(chosen, name=name, wait=False, output_dir=point.get("output_dir", folder))
