"""YAML and JSON config files as people save them, read into settings with dotted keys."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.spec.settings import Settings

LARGEST = 1_000_000

_PASTED_SPACE = "\N{NO-BREAK SPACE}"  # what a web page gives for a space
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENTS = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMAS = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")
_EXPONENT = re.compile(r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Twice(Exception):
    """A key, and the line on which it gets a second value."""


class Document(Settings):
    """`portable` is false if a strict reader, as Accelerate's is, would reject the file."""

    def __init__(self, name: str, data: bytes) -> None:
        super().__init__()
        if len(data) > LARGEST:
            raise LaunchError(f"{name} is over 1 MB, too large for a config file. Check the path.")
        self.name = name
        text, self.portable = _decode(data)
        if not text.strip():
            raise self._error(1, "it is empty")
        self.portable &= _PASTED_SPACE not in text
        self._text = re.sub(r"\r\n?", "\n", text).replace(_PASTED_SPACE, " ")
        self.is_json = name.lower().endswith(".json") or (
            not name.lower().endswith((".yaml", ".yml")) and text.lstrip().startswith("{")
        )
        try:
            self.data = self._read_json() if self.is_json else self._read_yaml()
        except RecursionError:
            raise self._error(1, "it is nested too deeply") from None
        if not isinstance(self.data, dict) or not self.data:
            raise self._error(1, "it holds no settings, as in `key: value`")

    def _error(self, line: int, cause: str) -> LaunchError:
        return LaunchError(f"{self.name}, line {line}: {cause}. Mend the file there.")

    def _twice(self, key: str, line: int) -> LaunchError:
        return self._error(line, f"{key} is given twice, with different values")

    def _read_json(self) -> Any:
        def blank(match: re.Match[str]) -> str:
            return match[1] or "\n" * match[0].count("\n")

        plain = _LAST_COMMAS.sub(blank, _COMMENTS.sub(blank, self._text))
        self.portable &= plain == self._text
        self._text = plain
        try:
            return json.loads(plain, object_pairs_hook=self._unique)
        except ValueError as error:
            cause = getattr(error, "msg", str(error))
            raise self._error(getattr(error, "lineno", 1), f"not valid JSON ({cause})") from None

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, item in pairs:
            if key in found:
                self.portable = False
                if found[key] != item:
                    line = self._text.count("\n", 0, self._text.rfind(f'"{key}"')) + 1
                    raise self._twice(key, line)
            found[key] = item
        return found

    def _read_yaml(self) -> Any:
        import yaml

        try:
            documents = [d for d in yaml.load_all(self._text, _yaml_loader()) if d is not None]
        except _Twice as twice:
            raise self._twice(*twice.args) from None
        except (yaml.YAMLError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            line = mark.line if mark else self._text.count("\n", 0, getattr(error, "position", 0))
            cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise self._error(line + 1, f"not valid YAML ({cause})") from None
        markers = list(re.finditer(r"\n---", self._text))
        if len(documents) > 1:
            line = self._text.count("\n", 0, markers[-1].end()) + 1 if markers else 1
            raise self._error(line, "a second YAML document begins")
        self.portable &= not re.search(r"\n---\s*\Z", self._text)
        return documents[0] if documents else None

    def get(self, key: str) -> Any:
        found = self.data
        for part in key.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def set(self, key: str, value: Any) -> None:
        old, new = (json.dumps(v) if isinstance(v, bool) else v for v in (self.get(key), value))
        self.note(f"{self.name}: {key}", old, new)
        *parents, last = key.split(".")
        holder = self.data
        for part in parents:
            if not isinstance(holder.get(part), dict):
                holder[part] = {}
            holder = holder[part]
        if value is None:
            holder.pop(last, None)
        else:
            holder[last] = value

    def label(self, key: str) -> str:
        position = 0
        for part in key.split("."):
            name = re.compile(rf"""(?m)(?:^[ \t]*|["']){re.escape(part)}["']?[ \t]*:""")
            if not (match := name.search(self._text, position)):
                return f"{self.name}: {key}"
            position = match.end()
        line = self._text.count("\n", 0, position) + 1
        return f"{self.name}, line {line}: {key}"

    def text(self) -> str:
        """The settings as they now stand, in a form that any reader takes."""
        if self.is_json:
            return json.dumps(self.data, indent=2) + "\n"
        import yaml

        return yaml.safe_dump(self.data, sort_keys=False)


def _decode(data: bytes) -> tuple[str, bool]:
    """The text, and whether it was plain UTF-8."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding), encoding == "utf-8"
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace"), False


@functools.cache
def _yaml_loader() -> Any:
    """PyYAML follows YAML 1.1, in which `1e-4` is text, and it lets a repeated key pass."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            seen: dict[str, str] = {}
            for key, item in node.value:
                scalar = isinstance(key.value, str) and isinstance(item.value, str)
                if scalar and seen.setdefault(key.value, item.value) != item.value:
                    raise _Twice(key.value, key.start_mark.line + 1)
            return node

    add: Any = Loader.add_implicit_resolver
    add("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
    return Loader
