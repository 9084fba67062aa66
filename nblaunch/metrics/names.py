"""Gives the common metrics their standard names, such as `loss`, whatever a trainer calls them."""

import functools
import re
from collections.abc import Collection

EVALUATION = r"(?:val|valid|validate|validation|validating|eval|evaluation|evaluating|test|testing)"
_TRAIN = r"(?:train_|training_|tr_|actor_|optim_|optimizer_)?"
_TOTAL = r"(?:reduced_train|total|lm|gpt|sft|step|batch|iter|cur|current)_"
_MEAN = r"(?:avg|average|mean|running|epoch|global_avg)_"
# Where two names on a line fit one standard name, the earlier row takes it.
_ROWS = tuple(
    (standard, re.compile(pattern))
    for standard, pattern in (
        ("loss", rf"{_TRAIN}loss(?:_step|_train|_training)?"),
        ("loss", rf"{_TRAIN}(?:{_TOTAL}loss(?:_value)?|loss_total|losses_total)"),
        ("loss", rf"{_TRAIN}{_MEAN}{_TRAIN}loss|loss_metrics_global_avg_loss"),
        ("eval_loss", r"(?:val|valid|validation|eval|dev)_loss(?:_epoch)?"),
        ("eval_loss", rf"(?:{_MEAN})?{EVALUATION}_(?:{_TOTAL}|{_MEAN})?loss|loss_{EVALUATION}"),
        ("lr", rf"{_TRAIN}(?:lr|learning_rate)"),
        ("lr", r"(?:current|cur|last)_(?:lr|learning_rate)|lr_(?:adam|sgd|rmsprop|adafactor)w?"),
        ("grad_norm", rf"{_TRAIN}(?:(?:total_|global_)?grad(?:ient)?_?norm|gnorm)"),
        ("epoch", rf"{_TRAIN}epoch|ep"),
    )
)
STANDARD = tuple(dict.fromkeys(standard for standard, _ in _ROWS))
_FIRST_ROW = {name: [row[0] for row in _ROWS].index(name) for name in STANDARD}
_IS_EVALUATION = re.compile(rf"{EVALUATION}_")


def normalized(name: str) -> str:
    """Returns the name in lower case, with `_` between its words."""
    return re.sub(r"[\s/.-]+", "_", name.lower())


@functools.lru_cache(maxsize=4096)
def standard(name: str) -> tuple[int, str] | None:
    """Returns the index of the first row that matches, and its standard name. None if none does."""
    words = normalized(name)
    return next(((n, row[0]) for n, row in enumerate(_ROWS) if row[1].fullmatch(words)), None)


@functools.lru_cache(maxsize=4096)
def identity(name: str) -> str:
    """Returns one key for a metric in any source: `train/acc` in TensorBoard is `acc` in text."""
    if (match := standard(name)) and match[0] == _FIRST_ROW[match[1]]:
        return match[1]
    return normalized(name).removeprefix("train_")


def find_name(wanted: str, names: Collection[str]) -> str | None:
    """Returns the name under which a job has a metric, such as `eval_loss` for `val_loss`."""
    if wanted in names:
        return wanted
    return next((name for name in names if identity(name) == identity(wanted)), None)


@functools.lru_cache(maxsize=4096)
def is_evaluation(name: str) -> bool:
    return bool(_IS_EVALUATION.match(identity(name)))


def as_evaluation(name: str) -> str:
    """Returns the name for a value that was measured in an evaluation."""
    if normalized(name).startswith(("train", "best")) or is_evaluation(name):
        return name
    if match := standard(name):
        return "eval_loss" if match[1] == "loss" else name
    return f"eval_{name}"


@functools.lru_cache(maxsize=256)
def standardized(names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names of one line, with each standard name given to its best match."""
    matches = sorted((match, i) for i, name in enumerate(names) if (match := standard(name)))
    result, given = list(names), set()
    for (_, name), index in matches:
        if name not in given:
            given.add(name)
            result[index] = name
    return tuple(result)
