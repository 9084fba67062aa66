"""Parses one line of a trainer's output into its metrics and the step that it names."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from nblaunch.metrics import names
from nblaunch.metrics.numbers import AMBIGUOUS, LabelledNumber, find_numbers
from nblaunch.metrics.patterns import MetricPattern

_BARE = 9  # the priority of a counter such as "[5/100]": any that has a name goes first
_MAX_STEP = 10**15
_SAMPLES = r"(?<=[\[(|,]) *\d[\d,]{0,15} ?/ *\d[\d,]{0,15} (?:samples|examples|images)\b(?![:=/])"
# Formats that leave their names out, print a placeholder for a value, or count something else.
_REWRITES = tuple(
    (hint, re.compile(pattern), replacement)
    for hint, pattern, replacement in (
        ("|Loss", r"^(\d+)\|(\d+)\|", r"epoch \1 global_step \2 "),  # torchtune
        ("] loss", r"^\[(\d+), +(\d+)\] ", r"epoch \1 step \2 "),  # PyTorch's tutorials
        # PyTorch's MNIST example and its quickstart count samples, which are no steps.
        ("%)]", r"(?i)(train(?:ing)? epoch:? *\d+(?:/\d+)?,?\s*)\[[ \d/]+\([ \d.]+%\)\]", r"\1| "),
        ("loss: ", r"^(loss: +\S+) +\[ *\d+/ *\d+\]$", r"\1"),
        (" samples", _SAMPLES, " "),
        (" examples", _SAMPLES, " "),
        (" images", _SAMPLES, " "),
        ("Train: ", r"Train: (\d+) \[", r"Train epoch \1 ["),  # timm
        ("after ", r"after (\d+) (step|iteration|batch|epoch)e?s", r"after \2 \1"),
        ("tps: ", r"loss: {1,3}-1\.0000 ", ""),  # torchtitan, on a stage that holds no loss
        ("'train_runtime'", r"'train_loss'", "'train_loss_mean'"),  # Trainer, of the whole run
    )
)
# A line that has one of these before its first value is a message that only mentions metrics.
_MESSAGE = re.compile(
    r"(?i:\b(?:(?:sav|resum|restor)(?:ing|ed)|load(?:ing|ed)(?= (?!time)\S)|starting"
    r"|checkpoint(?= )|overriding|new best|early stopping|improved|expected|settings?"
    r"|config(?:uration)?|arguments|args|hparams|hyperparameters)\b)"
    r"|(?:Error|Exception|Warning): |RunningAvgSamplesPerSec"
    r"|^\W{0,3}(?i:(?:sample|generated|completion|prompt|response|answer)"
    r"(?: text| output)?)(?: #?\d{1,9})?[:\]]"
    r"|^wandb: |^Best |^\++ \S|\s--[a-z]|^\s\s+\""
)
_CODE = re.compile(r"\s*(?:[\w.]{1,80} = )?[A-Za-z_][\w.]{0,80}\(\w+[=,]|\s\s+[\w.]{1,80} += ")
_MEAN = re.compile(r"[-+.\de]{1,30}\)")
_PREFIX = re.compile(r"(?:\[(?:default|rank)\d{1,9}\]:){1,2}")
_SETTINGS = re.compile(
    r"(?:train_|per_device_\w+_)?batch_?size|seed|(?:num_|n_|num_train_|max_)?epochs|gamma"
    r"|(?:max|warmup|total)_(?:steps|iters)|weight_decay|num_workers|step_size"
)
_NOT_METRICS = re.compile(r"(?:\w+_)?(?:rank|pid)|cuda|gpu|device|node|worker|world_size|v_num|eta")
_WELL_KNOWN = re.compile(
    r"(?:^|_)(?:loss|acc\d?|acc@\d|accuracy|ppl|perplexity|reward|f1|auc|bleu|mse|mae|rmse)$|^loss_"
)
_LOSS_SETTINGS = re.compile(r"loss_(?:scal\w+|weight|coef\w*|type|fn)$")


LineFormat = tuple[str, str]  # how a line writes the names of its counter and of its loss


@dataclass
class ParsedLine:
    """The metrics and the counter on one line, or in the text of one progress bar."""

    values: dict[str, float] = field(default_factory=dict)
    count: int | None = None  # of steps, perhaps within an epoch
    of: int | None = None  # the count at which it ends
    counter: str = ""  # the counter's name; empty for a bare "[5/100]"
    is_global: bool = False  # the counter runs through all epochs
    epochs: int | None = None
    evaluation: bool = False  # an evaluation printed it, so its counter may be of its own batches
    format: LineFormat | None = None  # None if a user's own pattern has matched
    is_whole: bool = False  # its loss, or else its first value, is printed as a whole number

    @property
    def is_sentence(self) -> bool:
        """Whether it has a loss as sums and sentences do: "Loss = 20", or "the loss is 20"."""
        return self.is_whole and self.format is not None and self.format[1].endswith((" =", " is"))


def parse_line(line: str, patterns: Sequence[MetricPattern]) -> ParsedLine | None:
    """Parses a line that has no terminal escapes. Returns None if it has no metrics."""
    if prefix := _PREFIX.match(line):
        line = line[prefix.end() :]
    parsed, start, has_metrics = _parse(line)
    is_plain = "loss" in parsed.values and parsed.count is not None
    if not has_metrics or _MESSAGE.search(line, 0, start) or (not is_plain and _CODE.match(line)):
        parsed.values.clear()
    _add_user_metrics(parsed, line, patterns)
    return parsed if parsed.values else None


def parse_bar_text(text: str, patterns: Sequence[MetricPattern]) -> ParsedLine:
    """Parses a bar's description and postfix."""
    parsed = _parse(text)[0]
    _add_user_metrics(parsed, text, patterns)
    return parsed


def _parse(line: str) -> tuple[ParsedLine, int, bool]:
    """Returns the parsed line, the position of its first value, and whether it holds metrics."""
    for hint, pattern, replacement in _REWRITES:
        if hint in line:
            line = pattern.sub(replacement, line, count=1)
    parsed = ParsedLine()
    found: dict[str, float] = {}
    printed: dict[str, LabelledNumber] = {}
    counters: list[tuple[int, LabelledNumber]] = []
    start, subject, name, evaluation, explicit = 0, "", "", False, False
    for number in find_numbers(line):
        label, value = number.label, number.value
        evaluation = evaluation if label.evaluation is None else label.evaluation
        if label.counter is not None or (number.of and not label.name):
            counters.append((_BARE if label.counter is None else label.counter, number))
        elif label.name or (label.explicit and subject):
            name = label.name or subject
            if evaluation or (name in found and any(map(names.is_evaluation, found))):
                name = names.as_evaluation(name)
            if names.identity(name) == "epoch":
                parsed.epochs = number.of
            elif not _is_ignored(name):
                start = start or number.start
                explicit |= label.explicit
                value /= number.of or 1
                parsed.evaluation |= evaluation
            if name not in found:
                found[name], printed[name] = value, number
        elif evaluation and label.opener == "(" and name and _MEAN.match(line, number.start):
            found[name] = value  # the mean so far, which at the last batch is the result
        subject = label.subject
    found = {name: value for name, value in found.items() if not _is_ignored(name)}
    own_names = tuple(found)
    standard = names.standardized(own_names)
    parsed.values = dict(zip(standard, found.values(), strict=True))
    if found:
        main = printed[own_names[standard.index("loss") if "loss" in parsed.values else 0]]
        parsed.format, parsed.is_whole = ("", main.label.written), main.text.rstrip(".").isdecimal()
    _set_counter(parsed, counters)
    counted = parsed.count is not None and any(priority != AMBIGUOUS for priority, _ in counters)
    return parsed, start, _are_metrics(tuple(parsed.values), counted, explicit)


def _set_counter(parsed: ParsedLine, counters: list[tuple[int, LabelledNumber]]) -> None:
    counters = [c for c in counters if 0 <= c[1].value < _MAX_STEP and c[1].value.is_integer()]
    if not counters:
        return
    priority, best = min(counters, key=lambda counter: counter[0])
    if priority == _BARE and len(counters) > 1:  # "[1/5][20/300]"
        parsed.values.setdefault("epoch", best.value)
        parsed.epochs, best = best.of, counters[-1][1]
    parsed.count, parsed.counter = int(best.value), best.label.name
    parsed.is_global = priority == 0
    parsed.format = parsed.format and (parsed.counter and best.label.written, parsed.format[1])
    parsed.of = next((p.of for _, p in counters if p.of and p.value == best.value), None)


@functools.lru_cache(maxsize=4096)
def _is_ignored(name: str) -> bool:
    return bool(_NOT_METRICS.fullmatch(names.normalized(name)))


@functools.lru_cache(maxsize=256)
def _are_metrics(found: tuple[str, ...], counted: bool, explicit: bool) -> bool:
    """Whether the values are metrics, not settings: a loss is, and others need a step or epoch."""
    if "loss" in found or "eval_loss" in found:
        return True
    others = [names.normalized(name) for name in found if name != "epoch"]
    if not others or any(map(_SETTINGS.fullmatch, others)):
        return False
    known = [
        name for name in others if _WELL_KNOWN.search(name) and not _LOSS_SETTINGS.search(name)
    ]
    if counted or "epoch" in found:
        return bool(explicit or known or {"lr", "grad_norm"} & set(others))
    return sum("loss" in name for name in known) > 1 and len(known) == len(others)


def _add_user_metrics(parsed: ParsedLine, line: str, patterns: Sequence[MetricPattern]) -> None:
    """Adds what the user's own patterns find."""
    for pattern in patterns:
        for name, text in pattern.search(line).items():
            if (number := next(find_numbers(text or ""), None)) is None:
                continue
            parsed.format = None
            if name != "step":
                parsed.values[name] = number.value
            elif 0 <= number.value < _MAX_STEP:
                parsed.count, parsed.of, parsed.counter = int(number.value), number.of, name
