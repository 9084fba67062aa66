"""What one line of a trainer's output says: its metrics, and the step that it names."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from nblaunch.readers import names
from nblaunch.readers.pairs import DOUBTFUL, Pair, pairs

_BARE = 9  # as a counter, "[5/100]" yields to any that has a name
_LARGEST_STEP = 10**15
# Formats that leave their names out, or print a value that is none.
_REWRITES = tuple(
    (hint, re.compile(pattern), replacement)
    for hint, pattern, replacement in (
        ("|Loss", r"^(\d+)\|(\d+)\|", r"epoch \1 global_step \2 "),  # torchtune
        ("Train: ", r"Train: (\d+) \[", r"Train epoch \1 ["),  # timm
        ("] loss", r"^\[(\d+), +(\d+)\] ", r"epoch \1 step \2 "),  # PyTorch's tutorials
        ("after ", r"after (\d+) (step|iteration|batch|epoch)e?s", r"after \2 \1"),
        ("tps: ", r"loss: {1,3}-1\.0000 ", ""),  # torchtitan, on a stage that holds no loss
        ("'train_runtime'", r"'train_loss'", "'train_loss_mean'"),  # Trainer, of the whole run
    )
)
# A line that has one of these before its first value only talks about metrics.
_TALK = re.compile(
    r"(?i:\b(?:(?:sav|resum|restor)(?:ing|ed)|load(?:ing|ed)(?= (?!time)\S)|starting"
    r"|checkpoint(?= )|overriding|new best|early stopping|improved|expected|settings?"
    r"|config(?:uration)?|arguments|args|hparams|hyperparameters)\b)"
    r"|(?:Error|Exception|Warning): |RunningAvgSamplesPerSec"
    r"|^wandb: |^Best |^\++ \S|\s--[a-z]|^\s\s+\""
)
_CODE = re.compile(r"\s*(?:[\w.]{1,80} = )?[A-Za-z_][\w.]{0,80}\(\w+[=,]|\s\s+[\w.]{1,80} += ")
_MEAN = re.compile(r"[-+.\de]{1,30}\)")
_PREFIX = re.compile(r"(?:\[(?:default|rank)\d{1,9}\]:){1,2}")
_SETTINGS = re.compile(
    r"(?:train_|per_device_\w+_)?batch_?size|seed|(?:num_|n_|num_train_|max_)?epochs|gamma"
    r"|(?:max|warmup|total)_(?:steps|iters)|weight_decay|num_workers|step_size"
)
_NO_METRICS = re.compile(r"(?:\w+_)?(?:rank|pid)|cuda|gpu|device|node|worker|world_size|v_num|eta")
_WELL_KNOWN = re.compile(
    r"(?:^|_)(?:loss|acc\d?|acc@\d|accuracy|ppl|perplexity|reward|f1|auc|bleu|mse|mae|rmse)$|^loss_"
)
_LOSS_SETTINGS = re.compile(r"loss_(?:scal\w+|weight|coef\w*|type|fn)$")


@dataclass
class Reading:
    values: dict[str, float] = field(default_factory=dict)
    count: int | None = None  # of steps, perhaps within an epoch
    of: int | None = None
    counter: str = ""  # its name; none for a bare "[5/100]"
    is_global: bool = False
    epochs: int | None = None
    evaluation: bool = False  # an evaluation printed it, so its counter may be of its own batches


def read_line(line: str, patterns: Sequence[re.Pattern[str]] = ()) -> Reading | None:
    """The metrics on a line without escapes, or None if it has none."""
    if prefix := _PREFIX.match(line):
        line = line[prefix.end() :]
    reading, start, sure = _read(line)
    is_plain = "loss" in reading.values and reading.count is not None
    if not sure or _TALK.search(line, 0, start) or (not is_plain and _CODE.match(line)):
        reading.values.clear()
    _add_own(reading, line, patterns)
    return reading if reading.values else None


def read_bar_text(text: str, patterns: Sequence[re.Pattern[str]] = ()) -> Reading:
    """What a bar's description and postfix say."""
    reading = _read(text)[0]
    _add_own(reading, text, patterns)
    return reading


def _read(line: str) -> tuple[Reading, int, bool]:
    """All that a line says, where its first value is, and whether it is a line of metrics."""
    for hint, pattern, replacement in _REWRITES:
        if hint in line:
            line = pattern.sub(replacement, line, count=1)
    reading = Reading()
    found: dict[str, float] = {}
    counters: list[tuple[int, Pair]] = []
    start, subject, name, evaluation, explicit = 0, "", "", False, False
    for pair in pairs(line):
        label, value = pair.label, pair.value
        evaluation = evaluation if label.evaluation is None else label.evaluation
        if label.counter is not None or (pair.of and not label.name):
            counters.append((_BARE if label.counter is None else label.counter, pair))
        elif label.name or (label.explicit and subject):
            name = label.name or subject
            if evaluation or (name in found and any(map(names.is_evaluation, found))):
                name = names.evaluated(name)
            if names.identity(name) == "epoch":
                reading.epochs = pair.of
            elif not _is_ignored(name):
                start = start or pair.start
                explicit |= label.explicit
                value /= pair.of or 1
                reading.evaluation |= evaluation
            found.setdefault(name, value)
        elif evaluation and label.opener == "(" and name and _MEAN.match(line, pair.start):
            found[name] = value  # the mean so far, which at the last batch is the result
        subject = label.subject
    found = {name: value for name, value in found.items() if not _is_ignored(name)}
    reading.values = dict(zip(names.renamed(tuple(found)), found.values(), strict=True))
    _count(reading, counters)
    counted = reading.count is not None and any(rank != DOUBTFUL for rank, _ in counters)
    return reading, start, _are_metrics(tuple(reading.values), counted, explicit)


def _count(reading: Reading, counters: list[tuple[int, Pair]]) -> None:
    counters = [c for c in counters if 0 <= c[1].value < _LARGEST_STEP and c[1].value.is_integer()]
    if not counters:
        return
    sureness, best = min(counters, key=lambda counter: counter[0])
    if sureness == _BARE and len(counters) > 1:  # "[1/5][20/300]"
        reading.values.setdefault("epoch", best.value)
        reading.epochs, best = best.of, counters[-1][1]
    reading.count, reading.counter, reading.is_global = (
        int(best.value),
        best.label.name,
        not sureness,
    )
    reading.of = next((p.of for _, p in counters if p.of and p.value == best.value), None)


@functools.lru_cache(maxsize=4096)
def _is_ignored(name: str) -> bool:
    return bool(_NO_METRICS.fullmatch(names.plain(name)))


@functools.lru_cache(maxsize=256)
def _are_metrics(found: tuple[str, ...], counted: bool, explicit: bool) -> bool:
    """A loss is enough. Other values need a step or an epoch, as settings look the same."""
    if "loss" in found or "eval_loss" in found:
        return True
    others = [names.plain(name) for name in found if name != "epoch"]
    if not others or any(map(_SETTINGS.fullmatch, others)):
        return False
    known = [
        name for name in others if _WELL_KNOWN.search(name) and not _LOSS_SETTINGS.search(name)
    ]
    if counted or "epoch" in found:
        return bool(explicit or known or {"lr", "grad_norm"} & set(others))
    return sum("loss" in name for name in known) > 1 and len(known) == len(others)


def _add_own(reading: Reading, line: str, patterns: Sequence[re.Pattern[str]]) -> None:
    """Add what the user's own patterns find."""
    for pattern in patterns:
        for name, text in match.groupdict().items() if (match := pattern.search(line)) else ():
            if (pair := next(pairs(text or ""), None)) is None:
                continue
            if name != "step":
                reading.values[name] = pair.value
            elif 0 <= pair.value < _LARGEST_STEP:
                reading.count, reading.of, reading.counter = int(pair.value), pair.of, name
