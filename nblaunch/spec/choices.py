"""Options as a flat table of text, so that they can be compared, saved and written into a line."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from nblaunch.spec.line import PAIRS, magic_line, option_words
from nblaunch.spec.options import OPTIONS, Options
from nblaunch.spec.secrets import MASK, Masker, secrets_in

# By an option's name, or by "params.K" or "env.K". None unsets one.
Choices = Mapping[str, str | None]
T = TypeVar("T")


def option_texts(options: Options) -> dict[str, str]:
    """Each value as it would be typed. `--metric` and a launcher's own flags are left out."""
    texts: dict[str, str] = {}
    for name, value in options.chosen().items():
        kind = OPTIONS[name].kind
        if name in PAIRS:
            texts |= {f"{name}.{key}": kind.write(item) for key, item in value.items()}
        elif not kind.repeats:
            texts[name] = OPTIONS[name].write(value)
    return texts


def choices_between(old: Options, new: Options) -> dict[str, str | None]:
    before, after = option_texts(old), option_texts(new)
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def with_choices(options: Options, choices: Choices) -> Options:
    for key, text in choices.items():
        name, _, item = key.partition(".")
        if not item:
            options = options.updated({name: text})
        elif text is None:
            others = {k: value for k, value in getattr(options, name).items() if k != item}
            options = replace(options, **{name: others})  # type: ignore[arg-type]
        else:
            options = options.updated({name: f"{item}={text}"})
    return options


def without_secrets(choices: Mapping[str, T]) -> dict[str, T]:
    """Also without those that were masked when they were saved."""
    mask = Masker()
    return {
        key: text
        for key, text in choices.items()
        if MASK not in mask(str(text)) and not secrets_in({key.partition(".")[2]: text})
    }


@dataclass(frozen=True)
class TypedLine:
    """A magic's line as it stands in its cell, with its quotes, `{expr}` and `$VAR`."""

    text: str
    spans: tuple[tuple[str, int, int], ...]  # the key, start and end of each option, in order

    def with_choices(self, choices: Choices) -> str:
        """An option changes where it stands, and a new one follows the last. The rest stays."""
        words = {
            k: magic_line(option_words(with_choices(Options(), {k: v}))) for k, v in choices.items()
        }
        typed, end = {key for key, _, _ in self.spans}, self.spans[-1][2]
        added = "".join(f" {new}" for key, new in words.items() if new and key not in typed)
        text = self.text[:end] + added + self.text[end:]
        for key, start, end in reversed(self.spans):
            if key in choices:
                new = words.pop(key, "")  # an option that was typed twice is written once
                text = text[:start] + new + text[end:].removeprefix("" if new else " ")
        return text.rstrip(" ")
