"""Prints the flags of launchers' own parsers as JSON. It runs in the job's Python, by path.

    python dump_flags.py MODULE...

With every launcher's module, it prints `known_flags.json`.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import json
import os
import sys
from typing import Any


class _Found(Exception):
    pass


def _stop(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
    raise _Found(parser)


def _flag(action: argparse.Action) -> dict[str, Any]:
    traits = {
        "choices": [str(choice) for choice in action.choices or ()],
        "whole": action.type is int,
        "default": bool(action.default),
    }
    return {
        "spellings": list(dict.fromkeys(action.option_strings)),
        "arity": 0 if action.nargs == 0 else 1,
        **{name: trait for name, trait in traits.items() if trait},
    }


def describe(module: str) -> dict[str, Any]:
    """Run the launcher's `main` as far as its parser: not all of them expose it."""
    main = importlib.import_module(module).main
    parse, argparse.ArgumentParser.parse_args = argparse.ArgumentParser.parse_args, _stop  # type: ignore[method-assign,assignment]
    try:
        getattr(main, "__wrapped__", main)()
    except _Found as found:
        parser = found.args[0]
    finally:
        argparse.ArgumentParser.parse_args = parse  # type: ignore[method-assign]
    actions = (a for a in parser._actions if a.option_strings and a.dest != "help")
    flags = {action.dest: _flag(action) for action in actions}
    version = importlib.metadata.version(module.partition(".")[0]).partition("+")[0]
    return {"version": version, "abbreviates": parser.allow_abbrev, "flags": flags}


if __name__ == "__main__":
    # This folder has an `accelerate.py` and a `deepspeed.py`, which would hide the real ones.
    sys.path = [path for path in sys.path if path != os.path.dirname(os.path.realpath(__file__))]
    print("\n" + json.dumps({module: describe(module) for module in sys.argv[1:]}))
