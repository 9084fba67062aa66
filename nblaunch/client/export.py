"""`job.export`: a folder whose run.sh repeats a job with no notebook."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.registry import backend_for
from nblaunch.client.export_sources import HOOK, RECORD, ExportedSources
from nblaunch.compat import overlay
from nblaunch.errors import LaunchError
from nblaunch.launchers import slurm
from nblaunch.shipping.contents import CodeManifest
from nblaunch.shipping.standalone import TRAIN, write_standalone
from nblaunch.spec import variables
from nblaunch.spec.line import option_words
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.secrets import (
    MASK,
    PLACEHOLDER,
    SHORTEST,
    is_secret_string,
    secrets_in,
    variable_of,
)
from nblaunch.spec.shellwords import Quoter, variable_for
from nblaunch.store.events import Applied
from nblaunch.store.job import StoredJob
from nblaunch.store.provenance import CodeRecord, RecordedFile, name_of, read_code_record
from nblaunch.system.cwd import absolute

_HERE = "\1"  # stands for the export's folder until a word is quoted
_SCRIPT = "script.sh"
_RANK = os.path.dirname(environment.HOOK)  # the package with the start-up hook and `script.py`
_FIND_RANK = """$("${PYTHON:-$program}" -c 'import nblaunch.rank as r; print(r.__path__[0])')"""
_UNSET = "set this variable. The job was given a secret here, which is not exported"


def export(job: StoredJob, path: Path) -> Path:
    folder = absolute(path)
    job.run.manifest()  # it raises if the run folder has been deleted
    if job.spec.options.group:
        raise LaunchError(
            f"Job {job.name} ran in a group, whose ranks hold what earlier cells left there. "
            "Launch the whole training as one cell without --group, and export that."
        )
    temporary = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise LaunchError(f"{folder} exists and is not an empty folder. Name a new one.")
        temporary.mkdir(parents=True)
        _Export(job, temporary).write()
        folder.mkdir(exist_ok=True)  # it may be somebody's working folder, so it is not replaced
        for entry in temporary.iterdir():
            shutil.move(entry, folder / entry.name)
    except OSError as error:
        raise LaunchError(f"Cannot export to {folder}: {error.strerror}. Name another.") from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    return folder


class _Export:
    """It works from the saved spec and plan, in which secrets are masked."""

    def __init__(self, job: StoredJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._spec, self._plan = job.manifest.spec, job.manifest.plan
        self._direct = backend_for(self._spec).exports_command
        self._python = self._plan.command[0] if self._direct else sys.executable
        self._quote = Quoter({_HERE: "here", str(job.run.configs): "configs", _RANK: "rank"})
        self._config = RankConfig.from_env(self._plan.env)
        record = read_code_record(job.run) or _todays_modules(job)
        roots = CodeManifest.read(job.run.code).path if self._spec.target.shipped else []
        self._sources, self._has_files = ExportedSources(record, roots), bool(record.files)
        self._hidden: dict[str, str] = {}  # variables by the secret in the code that each replaces

    def write(self) -> None:
        target, mask = self._spec.target, self._job.mask
        self._sources.write(self._folder, mask, self._hide, self._quote)
        if target.shipped:
            code, inline = self._job.run.code, not self._config.variables
            write_standalone(code, target.source or "", self._folder, self._require, mask, inline)
        elif target.source is not None:
            (self._folder / _SCRIPT).write_text(self._quote.script(target.source), encoding="utf-8")
        body = list(self._launcher_lines() if self._direct else self._nblaunch_lines())
        checks = [f': "${{{name}:?{_UNSET}}}"' for name in self._quote.needed]
        if others := [name for name in self._hidden.values() if name not in self._quote.needed]:
            checks.append(f"# The recorded Python files read secrets from: {', '.join(others)}")
        lines = [*self._opening(), *checks, "", *body, ""]
        run = self._folder / "run.sh"
        run.write_text("\n".join(lines), encoding="utf-8", errors="surrogateescape")
        run.chmod(0o755)
        if self._spec.options.slurm:
            self._write_batch_file(checks)

    def _write_batch_file(self, checks: list[str]) -> None:
        """For plain `sbatch`. With no --sbatch, nblaunch runs `srun` in the job that it is in."""
        plan, options = self._plan, self._spec.options
        request, name = slurm.read_request(options.sbatch), self._job.mask(self._job.name)
        flags = slurm.flags(request, name, int(plan.nnodes), plan.nproc)
        _, *opening = (slurm.HERE if line.startswith("here=") else line for line in self._opening())
        self._spec = self._spec.updated(sbatch=None, requeue=None)
        if options.requeue:
            opening.append("# Unlike the job that run.sh submits, this one is never requeued.")
        body = "\n".join([*opening, *checks, "", *self._nblaunch_lines()])
        (self._folder / "job.sbatch").write_bytes(os.fsencode(slurm.batch_file(flags, body)))

    def _opening(self) -> Iterator[str]:
        job, cwd = self._job, shlex.quote(self._plan.cwd)
        yield "#!/usr/bin/env bash"
        yield _comment(f"Repeats the job {job.mask(job.name)} ({job.id}).")
        yield "# Set PYTHON or WORKDIR to run it with another Python, or in another folder."
        yield "set -euo pipefail\n"
        yield 'here=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)'
        yield f"program={shlex.quote(self._python)}\nworkdir={cwd}"
        if self._spec.target.shipped:
            yield "[[ -d $workdir ]] || workdir=$here"
        elif (self._folder / self._sources.workdir).is_dir():
            yield f"[[ -d $workdir ]] || workdir=$here/{shlex.quote(self._sources.workdir)}"
        yield 'cd -- "${WORKDIR:-$workdir}"'
        if self._has_files:
            yield "# Python reads the recorded files in this folder in place of the originals."
            yield f"export {overlay.RECORD}=$here/{RECORD} {overlay.ROOT}=$PWD"

    def _launcher_lines(self) -> Iterator[str]:
        plan, quote = self._plan, self._quote
        yield from self._config_lines()
        yield from self._hook_lines()
        words = plan.command[1:]
        if self._spec.target.shipped:
            start = words.index("nblaunch.rank.main")
            flags = [word for word in words[2:start] if word != "-m"]
            words = [*words[:2], *flags, f"{_HERE}/{TRAIN}", *words[start + 2 :]]
        is_python = os.path.basename(self._python).startswith("python")
        program = '"${PYTHON:-$program}"' if is_python else '"$program"'
        yield f"{'' if self._has_temporary_configs else 'exec '}{program} {quote.command(words)}"

    def _hook_lines(self) -> Iterator[str]:
        """The job's variables, and nblaunch's start-up hook if an option needs that."""
        options, ranks = self._spec.options, self._job.ranks()
        pending = set(self._config.pending) - {"nproc", "output_dir"}
        changed = any(event.old != event.new for _, event in ranks.every(Applied))
        needs_hooks = bool(pending or changed or self._config.dp_change)
        if options.python:  # which may lack nblaunch
            yield f"rank={shlex.quote(_RANK)}"
        elif needs_hooks:
            yield "# nblaunch's hooks apply some of the options inside the ranks."
            yield f"rank={_FIND_RANK}"
        yield from self._variable_lines(self._variables())
        if needs_hooks:
            yield f"export {variables.LAUNCH}=0"
            yield 'export PYTHONPATH="$rank/hook${PYTHONPATH:+:$PYTHONPATH}"'
        elif self._has_files and not options.python:
            self._sources.write_hook(self._folder)
            yield f'export PYTHONPATH="$here/{HOOK}${{PYTHONPATH:+:$PYTHONPATH}}"'

    def _nblaunch_lines(self) -> Iterator[str]:
        target, options = self._spec.target, self._spec.options
        if (plan := self._job.run.launched_plan()) and plan.entry:
            yield _comment(f"Its last launcher call was:\n{shlex.join(plan.command)}")
        yield from self._variable_lines(options.env)
        # Other machines get only the variables that are given as options.
        env = options.env if options.hosts else {}
        options = replace(options, cwd=None, wait=False, env=env)
        entry = {"module": ["-m", target.entry], "shell": ["bash", target.entry]}
        if target.source is not None or target.shipped:
            entry[target.form] = [f"{_HERE}/{TRAIN if target.shipped else _SCRIPT}"]
        words = [*option_words(options), *entry.get(target.form, [target.entry]), *target.args]
        yield 'exec "${PYTHON:-$program}" -m nblaunch ' + self._quote.command(["run", *words])

    @property
    def _has_temporary_configs(self) -> bool:
        """Whether a copy has a secret, or the path of another copy, for run.sh to fill in."""
        folder = str(self._job.run.configs)
        return any(MASK in text or folder in text for text in self._plan.files.values())

    def _config_lines(self) -> Iterator[str]:
        """The changed copies of config files. Temporary ones exist only while the job runs."""
        if self._has_temporary_configs:
            yield "configs=$(mktemp -d)\ntrap 'rm -r -- \"$configs\"' EXIT"
            for path, text in self._plan.files.items():
                yield f"printf %s {self._quote.word(text)} >{self._quote.word(path)}"
        elif self._plan.files:
            yield "configs=$here/configs"
            (self._folder / "configs").mkdir()
            for path, text in self._plan.files.items():
                (self._folder / "configs" / Path(path).name).write_text(text, encoding="utf-8")

    def _variables(self) -> dict[str, str]:
        plan, options = self._plan, self._spec.options
        config = self._config
        if str(config.output_dir).endswith(self._job.id):  # it must not overwrite the job's own
            config = replace(config, output_dir=f"{_HERE}/output")
        env = plan.env | {k: v.replace("\\u0001/", f"{_HERE}/") for k, v in config.to_env().items()}
        if plan.gpus and isinstance(options.devices, tuple):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(plan.gpus)
        if options.python:  # which may lack nblaunch
            hooked = environment.inherited({**os.environ, **env})
            env |= {name: hooked[name] for name in ("PYTHONPATH", variables.LIBRARIES)}
        return env

    def _variable_lines(self, env: dict[str, str]) -> Iterator[str]:
        for name, value in env.items():
            if value == MASK:
                self._quote.need(name)
            else:
                yield f"export {shlex.quote(name)}={self._quote.word(value, f'{name}=')}"

    def _require(self, text: str, name: str) -> str | None:
        """As `_hide`, for code that surely runs: run.sh checks that the variable is set."""
        variable = self._hide(text, name)
        return variable and self._quote.need(variable)

    def _hide(self, text: str, name: str) -> str | None:
        is_one_value = SHORTEST <= len(text) <= 4096 and text.count(" ") < 3
        if text in self._hidden or not is_one_value:
            return self._hidden.get(text)
        is_masked = PLACEHOLDER.search(text) or self._job.mask.certain(text) != text
        if is_masked or is_secret_string(name, text):
            known = secrets_in(os.environ).items()
            own = next((k for k, v in known if text in (v, f"${{{variable_of(v)}}}")), name)
            variable = variable_for(own)
            if variable in self._hidden.values():
                variable += f"_{len(self._hidden) + 1}"
            self._hidden[text] = variable
        return self._hidden.get(text)


def _todays_modules(job: StoredJob) -> CodeRecord:
    """For a job of a release that kept no record."""
    root = os.path.realpath(job.manifest.plan.cwd)
    modules = CodeManifest.read(job.run.code).local_modules() if job.spec.target.shipped else []
    texts = {str(file): file.read_bytes().decode(errors="surrogateescape") for file in modules}
    files = {name_of(overlay.canonical(path), root): RecordedFile(texts[path]) for path in texts}
    return CodeRecord(root=root, files=files, packages={}, commit=None, diff=None)


def _comment(text: str) -> str:
    return "\n".join(f"# {line}" for line in text.splitlines())
