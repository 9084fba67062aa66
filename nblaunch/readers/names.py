"""One name for each of the usual metrics, whatever a trainer calls it."""

from __future__ import annotations

import functools
import re

EVALUATION = r"(?:val|valid|validate|validation|validating|eval|evaluation|evaluating|test|testing)"
_TRAIN = r"(?:train_|training_|tr_|actor_|optim_|optimizer_)?"
_WHOLE = r"(?:reduced_train|total|lm|gpt|sft|step|batch|iter|cur|current)_"
_MEAN = r"(?:avg|average|mean|running|epoch|global_avg)_"
# Where two names on a line fit one usual name, the earlier row takes it.
_ROWS = tuple(
    (usual, re.compile(pattern))
    for usual, pattern in (
        ("loss", rf"{_TRAIN}loss(?:_step|_train|_training)?"),
        ("loss", rf"{_TRAIN}(?:{_WHOLE}loss(?:_value)?|loss_total|losses_total)"),
        ("loss", rf"{_TRAIN}{_MEAN}{_TRAIN}loss|loss_metrics_global_avg_loss"),
        ("eval_loss", r"(?:val|valid|validation|eval|dev)_loss(?:_epoch)?"),
        ("eval_loss", rf"(?:{_MEAN})?{EVALUATION}_(?:{_WHOLE}|{_MEAN})?loss|loss_{EVALUATION}"),
        ("lr", rf"{_TRAIN}(?:lr|learning_rate)"),
        ("lr", r"(?:current|cur|last)_(?:lr|learning_rate)|lr_(?:adam|sgd|rmsprop|adafactor)w?"),
        ("grad_norm", rf"{_TRAIN}(?:(?:total_|global_)?grad(?:ient)?_?norm|gnorm)"),
        ("epoch", rf"{_TRAIN}epoch|ep"),
    )
)
USUAL = tuple(dict.fromkeys(usual for usual, _ in _ROWS))
_BEST = {name: [row[0] for row in _ROWS].index(name) for name in USUAL}
_IS_EVALUATION = re.compile(rf"{EVALUATION}_")


def plain(name: str) -> str:
    """The name in lower case, with `_` between its words."""
    return re.sub(r"[\s/.-]+", "_", name.lower())


@functools.lru_cache(maxsize=4096)
def usual(name: str) -> tuple[int, str] | None:
    """The usual name for this one, after a number that is lower for a better claim to it."""
    words = plain(name)
    return next(((n, row[0]) for n, row in enumerate(_ROWS) if row[1].fullmatch(words)), None)


@functools.lru_cache(maxsize=4096)
def identity(name: str) -> str:
    """What is the same for one metric by any route: `train/acc` in TensorBoard, `acc` in text."""
    claim = usual(name)
    return claim[1] if claim and claim[0] == _BEST[claim[1]] else plain(name).removeprefix("train_")


@functools.lru_cache(maxsize=4096)
def is_evaluation(name: str) -> bool:
    return bool(_IS_EVALUATION.match(identity(name)))


def evaluated(name: str) -> str:
    """The name of a value that was measured in an evaluation."""
    if plain(name).startswith(("train", "best")) or is_evaluation(name):
        return name
    if claim := usual(name):
        return "eval_loss" if claim[1] == "loss" else name
    return f"eval_{name}"


@functools.lru_cache(maxsize=256)
def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
    """Names that come together, with each usual name given to the one that best fits it."""
    claims = sorted((claim, index) for index, name in enumerate(names) if (claim := usual(name)))
    result, given = list(names), set()
    for (_, name), index in claims:
        if name not in given:
            given.add(name)
            result[index] = name
    return tuple(result)
