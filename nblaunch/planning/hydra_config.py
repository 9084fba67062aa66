"""Finds the config of a Hydra program, and writes values in the grammar of its overrides."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.compat import overlay
from nblaunch.planning.declared_flags import literal
from nblaunch.planning.installation import ask_python
from nblaunch.shipping.syntax import parse_statements

# Only Hydra knows what its defaults lists and packages compose to, so the job's Python is asked.
_COMPOSE = """
import json, runpy, sys
folder, name, overrides, overlay, record = json.loads({!r})
if record:
    runpy.run_path(overlay, run_name="sitecustomize")
files, config = [folder], None
def record(event, args):
    if event == "open" and str(args[0]).endswith(".yaml"):
        files.append(str(args[0]))
sys.addaudithook(record)
try:
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf
    with initialize_config_dir(folder, version_base=None):
        config = OmegaConf.to_container(compose(name, overrides))
finally:
    print(json.dumps([config, files], default=str))
"""
_FLAGS = {"--config-path": "folder", "-cp": "folder", "--config-name": "name", "-cn": "name"}
_PLAIN_TEXT = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII)
_composed: dict[tuple[str, str], tuple[Any, dict[str, int | None]]] = {}


@dataclass(frozen=True)
class HydraApp:
    folder: str | None  # that of its configs, if the source gives it
    name: str | None

    def is_group(self, key: str) -> bool:
        return bool(self.folder and os.path.isdir(os.path.join(self.folder, key.lstrip("+"))))

    def compose(self, words: Sequence[str], python: str, environ: Mapping[str, str]) -> Any:
        """Returns the config with the overrides among `words`, or None if Hydra cannot make it."""
        if not (self.folder and self.name and os.path.isdir(self.folder)):
            return None
        overrides = [word for word in words if re.match(r"~|[+\w][^=]*=", word)]
        recorded = overlay.__file__, environ.get(overlay.RECORD)  # for an exact rerun
        key = python, json.dumps([self.folder, self.name, overrides, *recorded])
        if key not in _composed or _composed[key][1] != _times(list(_composed[key][1])):
            config, files = ask_python(python, _COMPOSE.format(key[1]), environ) or (None, [])
            _composed[key] = config, _times(files)
        return _composed[key][0]


def _times(paths: Sequence[str]) -> dict[str, int | None]:
    times: dict[str, int | None] = dict.fromkeys(paths)
    for path in paths:
        with contextlib.suppress(OSError):
            times[path] = os.stat(path).st_mtime_ns
    return times


def find_app(source: str, path: str, words: Sequence[str]) -> HydraApp | None:
    """Reads `@hydra.main` in the source of the file `path`. The command's `words` override it."""
    if "hydra" not in source:
        return None
    names = [
        "hydra.main",
        *(["main"] if re.search(r"from hydra import .*\bmain\b", source) else []),
    ]
    nodes = (node for statement in parse_statements(source) or () for node in ast.walk(statement))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    for call in (decorator for function in functions for decorator in function.decorator_list):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in names:
            given = dict(zip(("config_path", "config_name"), call.args, strict=False))
            given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
            app = HydraApp(literal(given.get("config_path")), literal(given.get("config_name")))
            for word, following in zip(words, [*words[1:], ""], strict=False):
                flag, equals, value = word.partition("=")
                if flag in _FLAGS:
                    app = replace(app, **{_FLAGS[flag]: value if equals else following})
            beside = os.path.dirname(os.path.realpath(path))
            return replace(app, folder=app.folder and os.path.join(beside, app.folder))
    return None


def override_text(value: Any) -> str:
    """Returns the text after `key=` that Hydra reads as this value."""
    if isinstance(value, list):
        return f"[{','.join(map(override_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{override_text(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN_TEXT.fullmatch(value):
        return value
    # A backslash is doubled only before a quote, the closing one included.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), value)
    return f"'{escaped}'"
