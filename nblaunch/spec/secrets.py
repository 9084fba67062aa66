"""Finds tokens, keys and passwords in flags, variables and text, and masks them."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

MASK = "********"
SHORTEST = 6  # a shorter value would match ordinary text, so it is masked only beside its name

_SECRET_NAME = re.compile(
    r"(?:password|passwd|passphrase|apikey|(?:^|_)(?:token|secret|credentials?|auth|use_wandb"
    r"|(?:api|access|secret|private|auth|license|wandb|openai|comet|hf)_key(?:_id)?))$"
)
_SECRET_VARIABLE = re.compile(r"_KEY$|(?:DB|SQL|REDIS|SMTP|SSH|PROXY|USER)_?(?:PASS|PWD)$")
# In code and in prose, these mostly name something else.
_WEAK_NAME = re.compile(r"(?<!hf_)(?<!hub_)(?<!api_)(?<!auth_)(?<!access_)token$|auth$|wandb$")
# A tokenizer's tokens, and counts of them, are no secret.
_TOKENIZER_NAME = re.compile(
    r"(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask|eod|eot|start|end|stop|special|image|placeholder"
    r"|initializer|instance|class|per|max|min|num|next|first|last|new|add)_token$"
)
_HINTS = ("token", "key", "secret", "pass", "pwd", "cred", "auth", "wandb", "notify")
_HINT = re.compile("|".join(_HINTS), re.IGNORECASE)
_NO_VALUE = ("", "true", "false", "none", "null", MASK)
_TOKEN_FORMATS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|AKIA[A-Z0-9]{16}"
    r"|(?:sk-|github_pat_|glpat-|xox[abp]-|AIza|wandb_v1_)[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
    r"|(?<=wandb login )[\w-]{30,}"
    r"|(?:(?<=--notify[ =])|(?<=--notify[ =]['\"]))\w+://[^\s'\"]+"
    r"|(?:(?<=[Bb]earer )|(?<=ion: Basic )|(?<=ion: [Tt]oken ))(?![a-z]{1,15}\b)[\w.~+/=-]{6,}"
    r"|(?<=://)[^\s/:@]{0,64}:[^\s/@]{1,256}(?=@)"
)
# As on a command line, or in JSON. Any value counts.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=(?:(--[\w.-]{1,64})[= ]|([\w.-]{1,64})(?:=|\\?['"]: ?))"""
    r"""\\?['"]?(?![{\[])([^\s'",;)}\\]{1,999}))"""
)
# As in Python, YAML or a header, where the value may as well be an expression or a word.
_SPACED_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=([\w.-]{1,64})(?:['"]\]?)?(?:(?:: [\w |]{1,20})? = |[=:](?=['"])|: +)"""
    r"""(?:'([^'\n]{1,999})'|"([^"\n]{1,999})"|([^\s'",;.()\[\]{}]{1,999})(?![^\s,;])))"""
)
# A key and its value on a line of their own in a config file.
FILE_ENTRY = re.compile(
    r"""(?m)^([ -]*["']?([\w.-]+)["']?(?::| =) (["']?))(?![\[{])(.+?)(\3,?[ \r]*)$"""
)
VARIABLE = re.compile(r"NBLAUNCH_[0-9A-F]{16}_SECRET")
PLACEHOLDER = re.compile(rf"\$\{{{VARIABLE.pattern}\}}")  # in a recorded file
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{6,}|[^\s_]{20,}")
_WORD = re.compile(r"""[^\s'"=,;()\[\]{}<>]+""")


def is_secret(name: str, value: object) -> bool:
    """Whether a flag, key or variable of this name holds a secret."""
    is_url = _words_of(name) == "notify" and "://" in str(value)
    return (_is_secret_name(name) or is_url) and str(value).lower() not in _NO_VALUE


@functools.lru_cache(maxsize=4096)  # each process of a launch asks about every variable
def _is_secret_name(name: str) -> bool:
    words = _words_of(name)
    named = _SECRET_NAME.search(words) and not _TOKENIZER_NAME.search(words)
    return bool(named or (name.isupper() and _SECRET_VARIABLE.search(name)))


def is_secret_string(name: str, text: str) -> bool:
    """As `is_secret`, for a string in a program, where `token = "hello"` is no secret."""
    is_weak = not name.isupper() and _WEAK_NAME.search(_words_of(name))
    return is_secret(name, text) and not (is_weak and not _LIKE_A_KEY.fullmatch(text))


def secret_strings(text: str) -> Iterator[str]:
    """Yields the secrets that a program's text has in quotes, or that have a known format."""
    yield from _TOKEN_FORMATS.findall(text)
    for name, single, double, _ in _SPACED_ASSIGNMENT.findall(text):
        if is_secret_string(name, value := single or double) and "$" not in value:
            yield value


def secrets_in_file(text: str, is_python: bool) -> Iterator[str]:
    """Yields the secrets of a program, or of a config file or a bash script."""
    yield from _TOKEN_FORMATS.findall(text)
    lower = text.lower()
    if any(hint in lower for hint in _HINTS):
        lines = "\n".join(line for line in text.splitlines() if _HINT.search(line))
        yield from secret_strings(lines)
        if not is_python:
            yield from (lines[start:end] for _, start, end in _secret_spans(lines))
            yield from (entry[4] for entry in FILE_ENTRY.finditer(lines) if is_secret_entry(entry))


def is_secret_entry(entry: re.Match[str]) -> bool:
    """For a match of `FILE_ENTRY`."""
    return is_secret(entry[2], entry[4]) and not entry[4].startswith("$")


def variable_of(secret: str) -> str:
    """The environment variable that gives a job a secret of its recorded files."""
    return f"NBLAUNCH_{fingerprint(secret).partition(':')[2].upper()}_SECRET"


@functools.lru_cache(maxsize=4096)
def _words_of(name: str) -> str:
    return re.sub(r"[-.]+|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-+")).lower()


def secrets_in_words(words: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Yields the index, name and value of each secret in a command."""
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        before = words[index - 1] if index else ""
        follows_flag = before.startswith("--") and "=" not in before and not word.startswith("--")
        if follows_flag and is_secret(before, word):
            yield index, before, word
        elif equals and is_secret(name, value):
            yield index, name, value
        else:
            yield from ((index, name, word[start:end]) for name, start, end in _secret_spans(word))


def mask_words(words: Sequence[str]) -> list[str]:
    masked = list(words)
    for index, _, value in secrets_in_words(words):
        masked[index] = MASK.join(masked[index].rsplit(value, 1))
    return masked


def secrets_in(variables: Mapping[str, object]) -> dict[str, str]:
    """Returns the variables, or `--set` values, that are secrets or contain one.

    One within a dict or a list has a dotted name.
    """
    found: dict[str, str] = {}
    for name, value in variables.items():
        if isinstance(value, Mapping):
            found |= secrets_in({f"{name}.{key}": item for key, item in value.items()})
        elif isinstance(value, list | tuple):
            found |= secrets_in({f"{n}.{name}": item for n, item in enumerate(value)})
        elif isinstance(value, str) and (is_secret(name, value) or _TOKEN_FORMATS.search(value)):
            found[name] = value
    return found


def fingerprint(value: str) -> str:
    """Returns a hash by which another process can find a secret in a log without knowing it."""
    return f"{len(value)}:{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:16]}"


@dataclass(frozen=True)
class Masker:
    """Masks known values, words with a known fingerprint, and whatever looks like a secret."""

    values: Iterable[str] = ()
    fingerprints: Iterable[str] = ()

    def __call__(self, text: str) -> str:
        text, parts, position = self._known(text), [], 0
        for _, start, end in _secret_spans(text):
            parts += [text[position:start], MASK]
            position = end
        return "".join([*parts, text[position:]])

    def certain(self, text: str) -> str:
        """Masks nothing for the name beside it, so that code such as `token=token` still runs."""
        return _TOKEN_FORMATS.sub(MASK, self._known(text))

    def _known(self, text: str) -> str:
        for value in sorted(self.values, key=len, reverse=True):
            if len(value) >= SHORTEST:
                text = text.replace(value, MASK)
        if known := set(self.fingerprints):
            sizes = {n for item in known if (n := int(item.partition(":")[0])) >= SHORTEST}
            text = _WORD.sub(
                lambda m: MASK if len(m[0]) in sizes and fingerprint(m[0]) in known else m[0], text
            )
        return text


def _secret_spans(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields the name, start and end of each secret in free text, in order and with no overlap."""
    found = [("secret", *match.span()) for match in _TOKEN_FORMATS.finditer(text)]
    lower = text.lower()
    if any(hint in lower for hint in _HINTS):
        for match in _ASSIGNMENT.finditer(text):
            name, value = match[1] or match[2], match[3]
            if is_secret(name, value) and not value.startswith(("$", "--")):
                found.append((name, *match.span(3)))
        for match in _SPACED_ASSIGNMENT.finditer(text):
            name, value, bare = match[1], match[group := match.lastindex or 0], match[4]
            is_literal = not value.startswith("$") and (not bare or _LIKE_A_KEY.fullmatch(bare))
            if is_literal and is_secret_string(name, value):
                found.append((name, *match.span(group)))
    position = 0
    for name, start, end in sorted(found, key=lambda span: (span[1], -span[2])):
        if start >= position:
            yield name, start, end
            position = end
