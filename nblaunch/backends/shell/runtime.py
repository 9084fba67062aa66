"""The private folder on this machine through which a script's processes reach their supervisor."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.launchers.invocations import LAUNCHER_PROGRAMS
from nblaunch.launchers.programs import search_path
from nblaunch.planning.shell import call_options
from nblaunch.spec import variables
from nblaunch.system.files import Below

_SOURCE = Path(__file__).parent
_MARK = "bash\r"  # no other folder has a program of this name
_SHIMS = (*LAUNCHER_PROGRAMS, "python", "python3", _MARK)
_LONGEST_TMP = 60  # a socket's path may have only about 100 bytes
_OWN_BASH_ENV = "NBLAUNCH_BASH_ENV"
_BASH_ENV = """{{ _nblaunch_flags=$-; set +x; }} 2>/dev/null
{names}
source {trap}
[[ $_nblaunch_flags != *x* ]] || set -x
"""
CALL = "from nblaunch.backends.shell.call import main; main()"


@dataclass(frozen=True)
class RuntimeDir:
    path: Path

    socket = Below("socket")
    cell = Below("cell")  # the script, if it is a cell
    # Where the script last was: file, line, flags and two folders, each ended by a NUL.
    line = Below("line")
    # While it exists, launcher calls wait. Once the file `called` exists too, so does every shell.
    holding = Below("holding")

    @staticmethod
    def create() -> RuntimeDir:
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= _LONGEST_TMP else "/tmp"
        return RuntimeDir(Path(tempfile.mkdtemp(prefix="nblaunch-", dir=parent)))

    def prepare(self, payload: JobPayload) -> dict[str, str]:
        """Write what the script's shells need, and return their environment."""
        env = environment.for_job(payload)
        if "FORCE_COLOR" not in payload.job_environ:
            del env["FORCE_COLOR"]  # it would colour what `$(…)` captures
        shims = payload.run.shims(payload.node)  # a temporary folder often allows no programs
        places = {
            "runtime": self.path,
            "shims": shims,
            "hook": environment.HOOK,
            "bash_env": env.get("BASH_ENV", ""),
        }
        names = " ".join(f"nblaunch_{k}={shlex.quote(str(v))}" for k, v in places.items())
        trap = shlex.quote(str(_SOURCE / "trap.sh"))
        (self.path / "env").write_text(_BASH_ENV.format(names=names, trap=trap))
        shims.mkdir(exist_ok=True)
        shim = (_SOURCE / "shim.sh").read_text().replace("\n", f"\n{names}\n", 1)
        for name in _SHIMS:
            (shims / name).write_text(shim)
            (shims / name).chmod(0o700)
        own_path = environment.python_path(payload.environ)  # which a warm supervisor lacks
        libraries = [str(_SOURCE.parents[2]), *filter(os.path.isabs, own_path + sys.path)]
        start = [sys.executable, "-E", "-c", f"import sys; sys.path[:] = {libraries}; {CALL}"]
        (self.path / "call").write_text(json.dumps(start))
        target, options = payload.spec.target, payload.spec.options
        if target.source is not None:
            self.cell.write_text(target.numbered_source, encoding="utf-8")
        program = target.entry if target.form == "program" else ""
        if program or call_options(options):
            env[variables.NEEDS_LAUNCHER] = "1"
        if variables.HOLD in env:
            self.holding.touch()
        return {
            **env,
            "PATH": os.pathsep.join([str(shims), *search_path(env, options.python, program)]),
            "BASH_ENV": str(self.path / "env"),
            _OWN_BASH_ENV: env.get("BASH_ENV", ""),
            variables.RUNTIME_DIR: str(self.path),
        }

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def script_environment() -> dict[str, str]:
    """This process's environment as the script made it, without what `prepare` has added."""
    ours: tuple[str, ...] = (variables.RUNTIME_DIR, variables.HOLD, _OWN_BASH_ENV, "BASH_ENV")
    ours += (variables.NEEDS_LAUNCHER, variables.TRAINING_CLI)
    env = {name: value for name, value in os.environ.items() if name not in ours}
    if own := os.environ.get(_OWN_BASH_ENV):
        env["BASH_ENV"] = own
    path = [folder for folder in os.get_exec_path(env) if not os.path.exists(f"{folder}/{_MARK}")]
    return {**env, "PATH": os.pathsep.join(path)}
