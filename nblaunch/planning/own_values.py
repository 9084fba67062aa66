"""Reads a program's own batch size, learning rate and so on, from its source and its objects."""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nblaunch.dialects.dialect import PRECISIONS
from nblaunch.dialects.trainer import SCHEDULES
from nblaunch.shipping.syntax import nodes_of
from nblaunch.spec.options import OPTIONS

# The usual names of each option's variable, in any case.
_VARIABLES = {
    "batch_size": r"((train|micro|local|per_(device|gpu)(_train)?)_)?batch_size|bs",
    "grad_accum": r"(grad(ient)?_)?accum(ulation)?(_steps)?|grad_acc(_steps)?",
    "global_batch_size": r"global_batch_size",
    "lr": r"((base|init|initial|max|peak)_)?(lr|learning_rate)",
    "min_lr": r"min_(lr|learning_rate)",
    "warmup": r"(num_)?warmup_(steps|iters)",
    "steps": r"((max|num|n|total)_)?(train(ing)?_)?steps|(max|num|n)_iter(ation)?s",
    "epochs": r"((max|num|n|total)_)?(train_)?epochs",
    "seq_len": r"(max_)?seq_len(gth)?|sequence_length",
}
# The keywords of TrainingArguments, Lightning's Trainer and Accelerator, by option.
_KEYWORDS = {
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "accumulate_grad_batches": "grad_accum",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "warmup_steps": "warmup",
    "warmup_ratio": "warmup",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_epochs": "epochs",
    "mixed_precision": "precision",
    "bf16": "precision",
    "fp16": "precision",
}
_FRAMEWORK = re.compile(r"\w*(TrainingArguments|Config|Trainer|Accelerator)")
_OPTIMIZER = re.compile(r"\w*(Ada\w+|SGD|RMSprop|Lion|Muon|LBFGS|Optimizer)")
_LOOPS = {"epochs": r"epoch\w*|ep", "steps": r"(global_)?step|it|iter\w*|i|_"}
_UNKNOWN = object()

Value = tuple[str, Any]  # an option and a value, which may be _UNKNOWN


def option_of(variable: str) -> str | None:
    found = (option for option, names in _VARIABLES.items() if re.fullmatch(names, variable, re.I))
    return next(found, None)


def own_values(
    trees: Iterable[ast.Module], objects: Iterable[Any], variables: Mapping[str, Any]
) -> dict[str, Any]:
    """An option is left out if the code gives it several values, or one that it computes."""
    stated = [value for tree in trees for value in _in_tree(tree, variables)]
    stated += (value for each in objects for value in _in_object(each))
    named = [(option_of(name), value) for name, value in variables.items()]
    options = {option for option, _ in stated}
    by_option: dict[str, list[Any]] = {}
    for option, value in (*stated, *(pair for pair in named if pair[0] not in options)):
        if option and (option in _VARIABLES or option in options):
            by_option.setdefault(option, []).append(value)
    own = {}
    for option, values in by_option.items():
        with contextlib.suppress(ValueError, TypeError):
            read = {OPTIONS[option].kind.read(value) for value in values}
            if len(read) == 1 or option == "lr":  # whose peak is the highest
                own[option] = max(read)
    return {
        option: value for option, value in own.items() if option != "epochs" or "steps" not in own
    }


def _in_tree(tree: ast.Module, variables: Mapping[str, Any]) -> Iterator[Value]:
    known = _with_local_names(tree, variables)

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return known.get(node.id, _UNKNOWN)
        return node.value if isinstance(node, ast.Constant) else _UNKNOWN

    for node in nodes_of(tree):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), args, keywords):
                given = {keyword.arg: value(keyword.value) for keyword in keywords if keyword.arg}
                yield from _in_call(name, [value(arg) for arg in args[:2]], given)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [length]), body):
                # A loop of steps has the optimizer's step in itself, and under no condition.
                steps = any(re.fullmatch(r"\w*opt\w*\.step\(\)", _text(line)) for line in body)
                if re.fullmatch(_LOOPS["epochs"], name) and not steps:
                    yield "epochs", value(length)
                elif steps and re.fullmatch(_LOOPS["steps"], name) and not _is_inner(node, tree):
                    yield "steps", value(length)


def _text(statement: ast.stmt) -> str:
    return ast.unparse(statement) if isinstance(statement, ast.Expr) else ""


def _is_inner(loop: ast.For, tree: ast.Module) -> bool:
    """Whether a loop may run several times: within another, or in a function that one calls."""
    loops = (node for node in nodes_of(tree) if isinstance(node, ast.For | ast.While))
    others = [other for other in loops if other is not loop]
    by_epoch = any(isinstance(o, ast.For) and "epoch" in ast.unparse(o.target) for o in others)
    return by_epoch or any(loop in ast.walk(other) for other in others)


def _with_local_names(tree: ast.Module, variables: Mapping[str, Any]) -> dict[str, Any]:
    """A name that is bound more than once has no known value."""
    bound: Counter[str] = Counter()
    constants = {}
    for node in nodes_of(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                bound[name] += 1
            case ast.Assign([ast.Name(name)], ast.Constant(constant)):
                constants[name] = constant
    return {
        name: value for name, value in (constants | dict(variables)).items() if bound[name] <= 1
    }


def _in_call(name: str, args: list[Any], keywords: dict[str, Any]) -> Iterator[Value]:
    if _FRAMEWORK.fullmatch(name):
        yield from _in_settings(keywords)
    elif _OPTIMIZER.fullmatch(name) and ("lr" in keywords or args[1:]):
        yield "lr", keywords.get("lr", args[-1] if args else None)
    elif name == "DataLoader" and (keywords.get("shuffle") or "sampler" in keywords):
        yield "batch_size", keywords.get("batch_size", [*args[1:], 1][0])


def _in_settings(settings: Mapping[str, Any]) -> Iterator[Value]:
    for name, value in settings.items():
        option, value = _KEYWORDS.get(name), getattr(value, "value", value)
        if name in ("bf16", "fp16"):
            value = name if value is True else value or None
        elif option in ("schedule", "precision"):
            value = (SCHEDULES | PRECISIONS).get(value, _UNKNOWN)
        if option and value and value != -1:
            yield option, value


def _in_object(value: Any) -> Iterator[Value]:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    attributes = getattr(value, "__dict__", {})
    if "TrainingArguments" in kinds:
        yield from _in_settings(attributes)
    elif "Trainer" in kinds and "args" in attributes:
        yield from _in_object(attributes["args"])
    elif "Optimizer" in kinds:
        for group in attributes.get("param_groups", ()):
            rate = group.get("max_lr", group.get("initial_lr", group.get("lr")))
            yield "lr", rate if isinstance(rate, int | float) else _UNKNOWN
    elif "DataLoader" in kinds and "Sequential" not in type(attributes.get("sampler")).__name__:
        yield "batch_size", attributes.get("batch_size")
