"""The private folder on this machine through which a script's processes reach their supervisor."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nblaunch.engines.launchers import LAUNCHERS
from nblaunch.spec import variables
from nblaunch.supervisor import environment
from nblaunch.supervisor.order import Order

_HERE = Path(__file__).parent
_LAUNCHERS = [program for launcher in LAUNCHERS for program in launcher.programs]
_MARK = "bash\r"  # no other folder has a program of this name
_SHIMS = (*_LAUNCHERS, "python", "python3", _MARK)
_LONGEST_TMP = 60  # a socket's path may have only about 100 bytes
_OWN_BASH_ENV = "NBLAUNCH_BASH_ENV"
_BASH_ENV = """{{ _nblaunch_flags=$-; set +x; }} 2>/dev/null
{names}
source {trap}
[[ $_nblaunch_flags != *x* ]] || set -x
"""
CALL = "from nblaunch.supervisor.shell.call import main; main()"


@dataclass(frozen=True)
class Stage:
    path: Path

    @staticmethod
    def create() -> Stage:
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= _LONGEST_TMP else "/tmp"
        return Stage(Path(tempfile.mkdtemp(prefix="nblaunch-", dir=parent)))

    @property
    def socket(self) -> Path:
        return self.path / "socket"

    @property
    def line(self) -> Path:
        """Where the script last was: file, line, flags and two folders, each ended by a NUL."""
        return self.path / "line"

    @property
    def holding(self) -> Path:
        """While it exists calls wait, and once `catch` has made `called` so does every shell."""
        return self.path / "holding"

    @property
    def cell(self) -> Path:
        return self.path / "cell"

    def furnish(self, order: Order) -> dict[str, str]:
        """Write what the script's shells need, and give their environment."""
        run, node = order.run, order.node or 0
        env = environment.for_job(order.environ, order.plan, run, node)
        if "FORCE_COLOR" not in {**order.environ, **order.plan.env}:
            del env["FORCE_COLOR"]  # it would colour what `$(…)` captures
        shims = run.shims(node)  # not here: a temporary folder often allows no programs
        places = {
            "stage": self.path,
            "shims": shims,
            "hook": environment.HOOK,
            "bash_env": env.get("BASH_ENV", ""),
        }
        names = " ".join(f"nblaunch_{k}={shlex.quote(str(v))}" for k, v in places.items())
        trap = shlex.quote(str(_HERE / "trap.sh"))
        (self.path / "env").write_text(_BASH_ENV.format(names=names, trap=trap))
        shims.mkdir(exist_ok=True)
        for name in _SHIMS:
            (shims / name).write_text(
                (_HERE / "shim.sh").read_text().replace("\n", f"\n{names}\n", 1)
            )
            (shims / name).chmod(0o700)
        libraries = [str(_HERE.parents[2]), *filter(os.path.isabs, sys.path)]
        start = [sys.executable, "-E", "-c", f"import sys; sys.path[:] = {libraries}; {CALL}"]
        (self.path / "call").write_text(json.dumps(start))
        if order.spec.target.source is not None:
            self.cell.write_text(order.spec.target.source, encoding="utf-8")
        if variables.HOLD in env:
            self.holding.touch()
        return {
            **env,
            "PATH": os.pathsep.join([str(shims), *_search_path(env, order.spec.options.python)]),
            "BASH_ENV": str(self.path / "env"),
            _OWN_BASH_ENV: env.get("BASH_ENV", ""),
            variables.STAGE: str(self.path),
        }

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def without_stage(environ: Mapping[str, str]) -> dict[str, str]:
    """A call's environment as the script itself made it."""
    ours = (variables.STAGE, variables.HOLD, _OWN_BASH_ENV, "BASH_ENV")
    env = {name: value for name, value in environ.items() if name not in ours}
    if own := environ.get(_OWN_BASH_ENV):
        env["BASH_ENV"] = own
    path = [folder for folder in os.get_exec_path(env) if not os.path.exists(f"{folder}/{_MARK}")]
    return {**env, "PATH": os.pathsep.join(path)}


def _search_path(env: Mapping[str, str], python: str | None) -> list[str]:
    """A kernel's environment is often not activated, so that PATH leads to no launcher."""
    path = os.get_exec_path(env)
    if python:
        return [os.path.dirname(os.path.abspath(shutil.which(python) or python)), *path]
    if any(shutil.which(name, path=os.pathsep.join(path)) for name in _LAUNCHERS):
        return path
    return [os.path.dirname(sys.executable), *path]
