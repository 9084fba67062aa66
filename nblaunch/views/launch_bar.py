"""What stands beside the panel's Launch button: the line, and the ways to keep the choices."""

import re
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any

from nblaunch.client.submission import Submission
from nblaunch.shipping.variables import is_plain
from nblaunch.spec.choices import Choices
from nblaunch.spec.masking import known_secrets, masked_spec
from nblaunch.spec.options import OPTIONS, Options
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.views.form import PanelForm
from nblaunch.views.markup import Content, Html, button, join, notice, tag


def line_row(submission: Submission, form: PanelForm) -> Html:
    if form.has_invalid_text:
        return tag("p.muted", "Correct the marked value to launch.")
    code = runnable_code(submission, form)
    copy = code and tag("button.button", "Copy", data_copy=code)
    masked = MASK in code and tag("p.muted", "A copy has its secrets masked. Fill them in.")
    return join(tag("div.row", tag("code.grow", _words(form.line)), copy), masked)


def choices_row(submission: Submission, form: PanelForm, status: str) -> Content:
    """`status` says whether the choices are remembered."""
    if not (choices := form.choices):
        return None
    listed = Masker()(", ".join(_describe(key, text) for key, text in choices.items()))
    text = tag("p.grow", status, " ", tag("code", _words(listed)))
    reset = button("Use the cell's values", "reset")
    return notice("info", tag("div.row", text, _write_button(submission, choices), reset))


def runnable_code(submission: Submission, form: PanelForm) -> str:
    """A cell that launches the same job. Empty if a function's argument has no name to give."""
    spec = replace(submission.spec, options=form.options)
    spec = masked_spec(spec, Masker(known_secrets(spec, {})))
    if not submission.call:
        return "\n".join(filter(None, (form.line, spec.target.source))).rstrip("\n")
    function, *args = map(_expression, (submission.call[0], *submission.call[1]))
    if not function or not all(args):
        return ""
    arguments = [function, *[f"[{', '.join(args)}]"] * bool(args), *_keywords(spec.options)]
    return Masker()(f"import nblaunch\nnblaunch.launch({', '.join(arguments)})")


def _words(line: str) -> list[Html]:
    return [tag("span.word", word) for word in re.split("(?<= )(?=-)", line)]


def _describe(key: str, text: str | None) -> str:
    name, _, item = key.partition(".")
    flag = f"{OPTIONS[name].flag} {item}".rstrip()
    return f"no {flag}" if text is None else f"{flag}{'=' if item else ' '}{text}"


def _write_button(submission: Submission, choices: Choices) -> Content:
    """The page is given the whole line, which must therefore have no secret."""
    if not (typed := submission.typed_line):
        return None
    new = typed.with_choices(choices)
    if Masker(submission.spec.options.notify)(both := f"{typed.text}\n{new}") != both:
        return None
    return tag("button.button.write", "Put in the cell", data_old=typed.text, data_new=new)


def _expression(value: Any) -> str:
    """A literal, or a name under which the notebook has the value."""
    if is_plain(value):
        return repr(value)
    main = vars(sys.modules["__main__"])
    names = {name: each for name, each in main.copy().items() if not name.startswith("_")}
    own = getattr(value, "__name__", "") if callable(value) else ""
    found = (name for name, each in names.items() if each is value)
    in_modules = (
        f"{name}.{own}"
        for name, each in names.items()
        if isinstance(each, ModuleType) and vars(each).get(own) is value
    )
    return next(found, "") or next(in_modules, "")


def _keywords(options: Options) -> list[str]:
    values = options.chosen()
    values |= {"warmup": OPTIONS["warmup"].kind.write(options.warmup)} if options.warmup else {}
    flags = (flag.removeprefix("--").partition("=") for flag in options.launcher_flags)
    values |= {name.replace("-", "_"): text if equals else True for name, equals, text in flags}
    return [f"{name}={value!r}" for name, value in values.items()]
