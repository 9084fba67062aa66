"""Makes the plan for a spec."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nblaunch.dialects import sources
from nblaunch.dialects.dialect import Context
from nblaunch.dialects.known import recognise
from nblaunch.dialects.plain import PLAIN
from nblaunch.dialects.rewriting import rewrite
from nblaunch.dialects.trainer import TRAINER
from nblaunch.planning import checks, outputs
from nblaunch.planning.command import built_command, typed_command
from nblaunch.planning.configs import Configs, Files
from nblaunch.planning.machine import VISIBILITY, Machine, look
from nblaunch.planning.placement import choose_port, place
from nblaunch.planning.program import Program
from nblaunch.spec import variables
from nblaunch.spec.arithmetic import Numbers, Resolved, resolve
from nblaunch.spec.options import Training
from nblaunch.spec.plan import Change, Plan
from nblaunch.spec.problems import Problem, warning
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder


def make_plan(spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    """`run` need not exist yet. `environ` is the caller's, without `--env`."""
    return _Planner(spec, machine, run, {**environ, **spec.options.env}).plan()


def working_folder(spec: Spec) -> str:
    cwd = spec.options.cwd
    return os.path.join(spec.folder, os.path.expanduser(cwd)) if cwd else spec.folder


class _Planner:
    """Reads the command, applies the options to it, and then checks what has come of that."""

    def __init__(
        self, spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]
    ) -> None:
        self.options = options = spec.options
        self.run, self.cwd = run, working_folder(spec)
        self.remote = bool(options.hosts or options.slurm)
        self.files = Files(self.cwd, self.remote)
        if spec.target.form == "command":
            self.command = command = typed_command(spec, machine.python, self.cwd, environ)
        else:
            yaml = self.files.kind(options.config_file) == "accelerate"
            self.command = command = built_command(
                spec, machine.python, self.cwd, environ, run, yaml
            )
        if command.installation.python != machine.python:
            machine = look(command.installation.python, environ)
        self.program = Program(spec.target, command, self.cwd)
        self.dialect = recognise(command.entry, command.arguments)
        unmarked = self.dialect in (None, PLAIN) and command.arguments.names()
        if unmarked and not spec.target.shipped and self.program.parses_for_trainer:
            self.dialect = TRAINER
        self.configs = Configs(command, self.dialect, self.files, options)
        self.placement = placement = place(command, options, machine.gpus)
        # A program that looks for GPUs itself must find none when it was put on the CPU.
        self.hidden = dict.fromkeys(VISIBILITY, "") if placement.on_cpu and machine.gpus else {}
        self.context = Context(
            world=placement.world,
            environ=environ,
            capability=next((gpu.capability for gpu in placement.gpus), None),
            version=command.installation.version,
        )

    def plan(self) -> Plan:
        options, command, placement = self.options, self.command, self.placement
        engine, asked = command.engine, options.numbers()
        edit = rewrite(self.configs.sources, asked, self.context, placement.typed_world)
        resolved = self._resolve(edit.numbers)
        training, left = resolved.training, dict(edit.left)

        own_folder = outputs.output_dir(command.arguments, self.dialect, options, self.cwd)
        output_dir = own_folder or os.path.join(self.cwd, "nblaunch-output", self.run.path.name)
        if options.resume:
            reason = outputs.resume(command.arguments, self.dialect, own_folder)
            left |= {} if reason is None else {"resume": reason}
        if self.configs.loose:
            left["config_file"] = ""

        context = replace(self.context, training=training, dp=resolved.dp)
        problems = [
            *placement.problems,
            *resolved.problems,
            *sources.problems(self.configs.sources(), context),
            *checks.uncarried(left, self.dialect, command.entry, self.program),
            *checks.kept_batch(edit.typed_batch, training.global_batch_size),
            *self._no_checkpoint(own_folder),
            *self._absent(training),
        ]
        env = self._for_cpu(training) if placement.on_cpu else {}
        env |= engine.finish(placement.world, placement.on_cpu)
        if self.dialect is TRAINER and own_folder:
            env[variables.TRAINER_OUTPUT] = own_folder
        loopback = self._loopback()
        problems += choose_port(engine, placement, options, loopback, self.run.path.name)
        problems += engine.problems()
        edits = self.configs.changes()
        files, deepspeed = self.configs.copy(self.run.configs)
        if options.node_rank is not None and placement.nodes > 1:
            files |= engine.alone_on_node(str(self.run.configs))
        config = self._config(training, output_dir, deepspeed)
        return Plan(
            **training.numbers(),
            engine=command.launcher.engine,
            command=command.words(),
            entry=command.entry,
            cwd=self.cwd,
            env={**env, **options.env, **self.hidden, variables.CONFIG: config},
            files=files,
            nproc=placement.nproc,
            nnodes=placement.nnodes,
            node_rank=engine.node_rank(),
            world_size=placement.world,
            dp=resolved.dp,
            device=placement.device,
            gpus=tuple(gpu.id for gpu in placement.gpus),
            loopback=loopback,
            output_dir=output_dir,
            dialect=self.dialect.name if self.dialect else None,
            carried=tuple(option for option in asked if option not in left),
            changes=(*self._launcher_changes(), *command.arguments.changes, *edits),
            problems=tuple(_errors_first([*self.files.problems, *problems])),
        )

    def _config(self, training: Training, output_dir: str, deepspeed: str | None) -> str:
        """What `config()` gives the ranks."""
        options = self.options
        job = {"params": options.params, "resume": options.resume, "debug_rank": options.debug_rank}
        places = {"device": self.placement.device, "output_dir": output_dir, "deepspeed": deepspeed}
        return json.dumps({**training.numbers(), **job, **places})

    def _resolve(self, numbers: Numbers) -> Resolved:
        if world := self.placement.world:
            return resolve(Training(**numbers), world, self.placement.nodes)
        # With no number of ranks, only what does not depend on it can be derived and checked.
        bound = {*sources.BATCH, "tp", "pp", "cp", "ep", "tokens"}
        bound |= {"warmup"} if isinstance(numbers.get("warmup"), str) else set()
        free = resolve(Training(**{k: n for k, n in numbers.items() if k not in bound}), 1)
        training = replace(free.training, **{k: n for k, n in numbers.items() if k in bound})
        return Resolved(training, None, free.problems)

    def _sharder(self, training: Training) -> str | None:
        """What Accelerate is to shard the model with, if anything."""
        modes = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed"}
        if sharder := modes.get(str(self.configs.mode())):
            return sharder
        if self.dialect is TRAINER and self.configs.deepspeed():
            return "DeepSpeed"
        return "FSDP" if self.dialect is TRAINER and training.strategy == "fsdp" else None

    def _absent(self, training: Training) -> Iterator[Problem]:
        """What this machine lacks. That is only a warning in a plan for another machine."""
        options, placement, sharder = self.options, self.placement, self._sharder(training)
        zero = str(options.strategy).startswith("zero") and self.dialect is None
        deepspeed = zero or sharder == "DeepSpeed" or self.configs.deepspeed() is not None
        lenient = self.dialect and self.dialect.lenient and not (options.precision or sharder)
        problems = [
            *placement.absent,
            *checks.files(self.command, self.program, self.cwd),
            *checks.packages(self.command, options, deepspeed),
            *checks.precision(training, placement, certain=not lenient),
            *(
                checks.sharding_on_cpu(sharder, self.program)
                if sharder and placement.on_cpu
                else ()
            ),
            *(() if self.remote else checks.kernel_memory(placement)),
        ]
        for problem in problems:
            yield replace(problem, level="warning") if options.dry_run or self.remote else problem

    def _no_checkpoint(self, folder: str | None) -> Iterator[Problem]:
        resumes = self.options.resume and self.dialect is TRAINER and folder
        if resumes and not self.command.arguments.find("--resume_from_checkpoint"):
            yield warning(f"{folder} has no whole checkpoint, so the job starts anew.", "resume")

    def _for_cpu(self, training: Training) -> dict[str, str]:
        """Edit the command for CPU ranks, and give the variables that they need."""
        arguments = self.command.arguments
        if self.dialect is TRAINER and arguments.on("--bf16") and self.program.parses_for_trainer:
            arguments.switch("--use_cpu", True)  # or it refuses bf16
        if self._sharder(training) == "DeepSpeed" and (
            self.options.no_check or self.program.patches_accelerate
        ):
            return {}  # with the variable, DeepSpeed never engages, patched or not
        return {"ACCELERATE_USE_CPU": "true"}  # without it, each rank of Accelerate trains alone

    def _loopback(self) -> bool:
        """Whether nothing outside this machine has to reach a launcher whose command is ours."""
        outside = self.command.engine.find("rdzv_endpoint", "mpirun_hostfile")
        return not self.command.typed and self.placement.nnodes == 1 and not outside

    def _launcher_changes(self) -> list[Change]:
        """In a command that we build, only what overrides the user's own YAML is a change."""
        changes = self.command.engine.changes
        return changes if self.command.typed else [change for change in changes if change.old]


def _errors_first(problems: list[Problem]) -> list[Problem]:
    unique = {problem.message: problem for problem in problems}
    return sorted(unique.values(), key=lambda problem: problem.level != "error")
