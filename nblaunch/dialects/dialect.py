"""What a dialect is: how one framework's settings give each option, and take it back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nblaunch.spec.arithmetic import warmup_steps
from nblaunch.spec.options import OPTIONS, Training
from nblaunch.spec.problems import Problem
from nblaunch.spec.settings import Settings

# A value that is set, but that we have no name or number for. It keeps a default from applying.
OTHER: Any = object()

DEEPSPEED_FLAGS = ("--deepspeed_config", "--deepspeed", "--ds_config")
ZERO_STAGES = {"0": "ddp", "1": "zero1", "2": "zero2", "3": "zero3"}


class Unreadable(Exception):
    """A setting has a value that its framework would reject. The message names it."""


class Refused(Exception):
    """A dialect has no way to say a value. The message gives the reason."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """The job around the settings, for writers and rules."""

    training: Training = field(default_factory=Training)
    world: int | None = None
    dp: int | None = None
    environ: Mapping[str, str] = field(default_factory=dict)
    capability: int | None = None  # the GPUs' major compute capability
    version: Callable[[str], str | None] = lambda package: None

    def warmup_steps(self) -> int:
        """The warm-up as a count, for a framework that takes no ratio."""
        steps = warmup_steps(self.training.warmup or 0, self.training.steps)
        if steps is None:
            raise Refused("it counts the warm-up in steps, so give a count, or --steps too")
        return steps


@dataclass(frozen=True)
class Field:
    """One option in a dialect. `read` gives None where the settings leave it open."""

    read: Callable[[Any], Any]  # settings
    write: Callable[[Any, Any, Context], None]  # settings, value, context


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    fields: Mapping[str, Field]  # by option name
    marks: tuple[str, ...] = ()  # flags that only this framework has
    entries: tuple[str, ...] = ()  # parts of a script's or module's name that give it away
    needs: tuple[str, ...] = ()  # flags of which one must be there too, where the marks are weak
    unless: tuple[str, ...] = ()  # flags that show a program to be only borrowing some names
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the framework's own
    rules: Callable[[Any, Context], Iterable[Problem]] = lambda settings, context: ()
    output: tuple[str, ...] = ()  # the flag that names the folder for checkpoints
    default_output: str | None = None
    resume: Callable[[Any, str | None], None] | None = None  # settings, the last checkpoint
    deepspeed: tuple[str, ...] = DEEPSPEED_FLAGS  # those that may name a DeepSpeed JSON file
    rounds_batch: str | None = None  # a switch that rounds the global batch down to what divides
    lenient: bool = (
        False  # its programs may cope by themselves with a precision that a device lacks
    )


def value(settings: Settings, option: str, *keys: str) -> Any:
    """The first of these keys that is present, read as this option's kind of value."""
    if (key := settings.find(*keys)) is None or (raw := settings.get(key)) == "auto":
        return None
    kind = OPTIONS[option].kind
    with contextlib.suppress(ValueError, TypeError):
        return kind.read(raw)
    given = "has no value" if raw is True else f"is {raw!r}"
    raise Unreadable(f"{settings.label(key)} {given}. It takes {kind.expects}.")


def count_of(settings: Settings, *keys: str) -> int | None:
    """A count for which 0 or less means that it is not set."""
    key = settings.find(*keys)
    if key is None or str(settings.get(key)).startswith("-") or str(settings.get(key)) == "0":
        return None
    count: int | None = value(settings, "steps", key)
    return count


def put(settings: Settings, keys: Iterable[str], new: Any, add: bool = True) -> None:
    """Write to the key that is in use, or else add the first."""
    keys = list(keys)
    if key := settings.find(*keys) or (add and keys[0]):
        settings.set(key, new)


def number(option: str, *keys: str, add: bool = True) -> dict[str, Field]:
    """An option that is one flag's value. Without `add`, only a flag in use is written."""

    def read(settings: Settings) -> Any:
        return value(settings, option, *keys)

    return {option: Field(read, lambda settings, new, _: put(settings, keys, new, add))}


def named(option: str, names: Mapping[str, str], *keys: str, add: bool = True) -> dict[str, Field]:
    """An option that is one flag's choice. `names` maps the framework's words to ours."""

    def read(settings: Settings) -> Any:
        key = settings.find(*keys)
        if key is None or settings.get(key) == "auto":
            return None
        return names.get(str(settings.get(key)), OTHER)

    def write(settings: Settings, new: Any, _: Context) -> None:
        if add or settings.find(*keys):
            put(settings, keys, theirs(names, new))

    return {option: Field(read, write)}


def theirs(names: Mapping[str, str], ours: str) -> str:
    """The framework's first word for one of ours."""
    for word, meaning in names.items():
        if meaning == ours:
            return word
    raise Refused(f"it has only {', '.join(dict.fromkeys(names.values()))}")


def precision_switches(bf16: str = "--bf16", fp16: str = "--fp16") -> dict[str, Field]:
    switches = {"bf16": bf16, "fp16": fp16}

    def read(settings: Settings) -> str | None:
        chosen = [name for name, key in switches.items() if settings.on(key)]
        if len(chosen) > 1:
            raise Unreadable(f"{bf16} and {fp16} are both on. Keep one of them.")
        return chosen[0] if chosen else None

    def write(arguments: Any, new: str, _: Context) -> None:
        for name, key in switches.items():
            arguments.switch(key, name == new)

    return {"precision": Field(read, write)}


def steps_or_epochs(steps: tuple[str, ...], epochs: str) -> dict[str, Field]:
    """A length in steps that, when positive, wins over the one in epochs."""

    def read_epochs(settings: Settings) -> Any:
        return OTHER if count_of(settings, *steps) else value(settings, "epochs", epochs)

    def write_epochs(settings: Settings, new: float, _: Context) -> None:
        put(settings, steps, None, add=False)
        settings.set(epochs, new)

    return {
        "steps": Field(lambda s: count_of(s, *steps), lambda s, new, _: put(s, steps, new)),
        "epochs": Field(read_epochs, write_epochs),
    }


def warmup_in_epochs(key: str) -> dict[str, Field]:
    """A warm-up in whole epochs, which is a ratio of `--epochs`."""

    def read(settings: Settings) -> Any:
        if settings.get(key) is None:
            return None
        length, epochs = value(settings, "lr", key), value(settings, "epochs", "--epochs")
        return 0 if length == 0 else length / epochs if epochs else OTHER

    def write(settings: Settings, new: float, context: Context) -> None:
        epochs = context.training.epochs
        length = round(new * epochs, 6) if epochs and isinstance(new, float) else None
        if new and (length is None or length % 1):
            raise Refused("it warms up for whole epochs, so give a ratio of --epochs that is one")
        settings.set(key, int(length or 0))

    return {"warmup": Field(read, write)}


def share(part: float, whole: float) -> float:
    """A ratio, without the noise of binary fractions."""
    return float(f"{part / whole:.12g}") if whole else 0.0


def scaled(whole: float | None, ratio: float | None) -> float | None:
    return None if whole is None or ratio is None else float(f"{whole * ratio:.12g}")
