"""Finds the user's files that a plan runs, and the packages of its Python."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from nblaunch.launchers.invocations import PYTHON_NAME
from nblaunch.planning.installation import Installation
from nblaunch.shipping.contents import CodeManifest, shipped_text
from nblaunch.shipping.source_search import SourceSearch
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.system.packages import installed_packages


def find_sources(
    spec: Spec, plan: Plan, code: Path, environ: Mapping[str, str], known: Collection[str] = ()
) -> SourceSearch:
    """`code` has a shipped target. The files at the `known` paths are not looked into."""
    target, options, entry = spec.target, spec.options, plan.entry or ""
    script = os.path.join(plan.cwd, entry)
    is_file = not target.shipped and target.source is None and os.path.isfile(script)
    roots = [os.path.dirname(os.path.realpath(script))] if is_file else []
    roots += _installation(plan, environ).own_folders
    manifest = CodeManifest.read(code) if target.shipped else CodeManifest()
    roots = [*manifest.path_before, *roots, *manifest.path_after]
    search = SourceSearch(plan.cwd, roots, plan.output_dir, known)
    if target.shipped:
        values = [
            *target.arguments.values(),
            *(target.code.variables.values() if target.code else ()),
        ]
        search.add_modules(manifest.packages)
        search.add_text("\n".join([shipped_text(code), *map(repr, values)]), "python")
    elif target.source is not None:
        search.add_text(target.source, "bash")
    elif is_file:
        search.add_program(entry, "bash" if plan.provisional else "python")
    elif not plan.provisional:  # a module, or a folder with a __main__.py
        search.add_modules([entry.rstrip("/").replace("/", ".")])
    search.add_words([*target.args, *options.launcher_flags])
    settings = {"config": options.config_file or "", **options.env, **options.params}
    search.add_words([f"{name}={value}" for name, value in settings.items()])
    return search.complete()


def packages_of(spec: Spec, plan: Plan, environ: Mapping[str, str]) -> dict[str, str]:
    """Empty if the ranks' Python is on another host, or is a bash script's to choose."""
    is_known = PYTHON_NAME.fullmatch(os.path.basename(plan.command[0])) and not spec.options.hosts
    return installed_packages(_installation(plan, environ).folders()) if is_known else {}


def _installation(plan: Plan, environ: Mapping[str, str]) -> Installation:
    return Installation(plan.command[0], plan.cwd, {**environ, **plan.env})
