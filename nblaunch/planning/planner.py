"""Makes the plan for a spec."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from nblaunch.compat.overlay import Overlay
from nblaunch.dialects import sources
from nblaunch.dialects.dialect import Context, Refused
from nblaunch.dialects.rewriting import Accumulation, RewriteResult, rewrite
from nblaunch.dialects.trainer import TRAINER
from nblaunch.planning import checks, outputs
from nblaunch.planning.command import built_command, typed_command
from nblaunch.planning.configs import CommandConfigs, ConfigReader
from nblaunch.planning.machine import Machine, detect_machine
from nblaunch.planning.placement import choose_port, place
from nblaunch.planning.program import Program
from nblaunch.planning.program_settings import ProgramSettings
from nblaunch.planning.routes import Routes
from nblaunch.planning.versions import check_versions
from nblaunch.spec import variables
from nblaunch.spec.arithmetic import BATCH, Numbers, Resolved, resolve, select, without
from nblaunch.spec.options import PARALLEL_SIZES, Training
from nblaunch.spec.plan import Change, Plan
from nblaunch.spec.problems import Problem, warning
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.schedules import TRAINER_TIMESCALE
from nblaunch.spec.spec import Spec, working_folder
from nblaunch.store.folder import RunFolder

SCRIPT_RUNNER = str(Path(__file__).parent.parent / "rank" / "script.py")
_GUESSED_ACCUMULATION = (
    "Tokens are turned into steps with an accumulation of 1, as the program's own is not known. "
    "Give --grad-accum or --global-batch-size to be sure."
)


def make_plan(spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    """Returns the plan. `run` need not exist yet. `environ` is the caller's, without `--env`."""
    with Overlay(environ).for_this_thread():
        return _Planner(spec, machine, run, {**environ, **spec.options.env}).plan()


class _Planner:
    """Reads the command, applies the options to it, and then checks the result."""

    def __init__(
        self, spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]
    ) -> None:
        self.options = options = spec.options
        self.run, self.cwd, self.remote = run, working_folder(spec), machine.remote
        self.reader = ConfigReader(self.cwd, self.remote)
        if spec.target.form == "command":
            command = typed_command(spec, machine.python, self.cwd, environ)
        else:
            yaml = self.reader.kind(options.config_file) == "accelerate"
            command = built_command(spec, machine.python, self.cwd, environ, run, yaml)
        if command.installation.python != machine.python:
            machine = detect_machine(command.installation.python, environ)
        self.machine, gpus = machine, machine.gpus
        self.program = Program(spec.target, command, self.cwd)
        self.settings = ProgramSettings(command, self.program, options.params, self.cwd, environ)
        self.dialect = self.settings.dialect
        self.command = command = replace(command, arguments=self.settings.arguments)
        is_trainer = self.dialect is TRAINER and not self.settings.arguments.declared.complete
        self.routes = Routes(self.program.facts, not options.no_hooks, is_trainer)
        self.configs = CommandConfigs(command, self.dialect, self.reader, options)
        self.placement = placement = place(command, options, gpus)
        self.configs.shared = self.settings.shared(placement.nnodes == 1)
        # A program that looks for GPUs itself must find none when it was put on the CPU.
        self.hide_gpus = (
            dict.fromkeys(variables.VISIBILITY, "") if placement.on_cpu and gpus else {}
        )
        self.context = Context(
            world=placement.world,
            environ=environ,
            capability=min(filter(None, (gpu.capability for gpu in placement.gpus)), default=None),
            version=command.installation.version,
        )

    def plan(self) -> Plan:
        options, command, placement = self.options, self.command, self.placement
        engine, asked = command.engine, options.numbers()
        rewritten = self._with_own_batch(self._rewrite(asked), asked)
        resolved = self._resolve(rewritten.numbers, rewritten.unknown_accumulation)
        training, unapplied = resolved.training, dict(rewritten.unapplied)

        placement.prefer(lambda gpu: gpu.bf16 or training.precision != "bf16")

        own_folder = outputs.output_dir(command.arguments, self.dialect, options, self.cwd)
        output_dir = own_folder or os.path.join(self.cwd, "nblaunch-output", self.run.path.name)
        if options.resume:
            reason = outputs.resume(command.arguments, self.dialect, own_folder)
            unapplied |= {} if reason is None else {"resume": reason}
        if self.configs.unpassed_file:
            unapplied["config_file"] = ""

        context = replace(self.context, training=training, dp=resolved.dp)
        problems = [
            *placement.problems,
            *self.settings.problems,
            *(self._soften(problem, asked) for problem in resolved.problems),
            *sources.problems(self.configs.sources(), context),
            *checks.unapplied_options(
                unapplied, self.dialect, command.entry, self.program, self.routes
            ),
            *rewritten.problems,
            *self._check_tokens(rewritten.numbers),
            *self._check_checkpoint(own_folder),
            *self._check_machine(training, unapplied),
        ]
        assumed = self._assumptions(training)
        missed = [*unapplied, *rewritten.neutral]
        carried = [
            *(option for option in asked if option not in missed),
            *(f"params.{name}" for name in self.settings.params),
        ]
        routes = self.routes.all({*self.configs.options(), *carried}.difference(missed))
        env = self._adapt_to_cpu(training) if placement.on_cpu else {**self.machine.gpu_env}
        env |= engine.finalize(placement.world, placement.on_cpu)
        if self.dialect is TRAINER and own_folder and self._takes_resume_flag():
            env[variables.TRAINER_OUTPUT] = own_folder
        loopback = self._can_use_loopback()
        if options.master_port:
            engine.set_option("master_port", options.master_port)
        if not self.remote:
            problems += choose_port(engine, placement, options, loopback, self.run.path.name)
        edits = self.configs.changes()
        files, deepspeed = self.configs.copy(self.run.configs)
        edits += [*self.settings.changes, *_scaled_accumulation(rewritten.dp_change)]
        files |= self.settings.copy(str(self.run.configs), files)
        one_node = options.node_rank is not None and placement.nodes > 1
        files |= engine.generate_files(str(self.run.configs), one_node)
        problems += engine.problems()
        config = self._rank_config(training, missed, carried)
        config = replace(
            config, output_dir=output_dir, deepspeed=deepspeed, dp_change=rewritten.dp_change
        )
        if config.variables and not self.program.is_shipped:
            command = replace(
                command, program=[*command.program[:-1], SCRIPT_RUNNER, command.entry]
            )
        return Plan(
            **training.numbers(),
            engine=command.launcher.engine,
            command=command.words(),
            entry=command.entry,
            cwd=self.cwd,
            env={**env, **options.env, **self.hide_gpus, **config.to_env()},
            files=files,
            nproc=placement.nproc,
            nnodes=placement.nnodes,
            node_rank=engine.node_rank(),
            world_size=placement.world,
            dp=resolved.dp,
            device=placement.device,
            gpus=tuple(gpu.id for gpu in placement.gpus),
            gpu_uuids={gpu.id: gpu.uuid for gpu in placement.gpus if gpu.uuid},
            takes_all_gpus=placement.takes_all_gpus,
            loopback=loopback,
            restarts=(engine.can_restart and engine.get_int("max_restarts")) or 0,
            output_dir=output_dir,
            dialect=self.dialect.name if self.dialect else None,
            carried=tuple(carried),
            own=self.program.facts.own,
            needs=self.program.facts.needs,
            constants=self.routes.constants(),
            routes=routes,
            assumed=assumed,
            timescale=TRAINER_TIMESCALE if self._runs_trainer() else None,
            changes=(*self._launcher_changes(), *command.arguments.changes, *edits),
            problems=tuple(_errors_first([*self.reader.problems, *problems])),
        )

    def _rank_config(self, training: Training, missed: list[str], carried: list[str]) -> RankConfig:
        options, routes, numbers = self.options, self.routes, training.numbers()
        others = [f"params.{name}" for name in options.params]
        others += ["output_dir"] if options.output_dir else []
        others += ["nproc"] if options.nproc or options.num_processes or self.command.typed else []
        pending = routes.pending([*missed, *(n for n in others if n not in carried)], numbers)
        words = routes.facts.words
        return RankConfig(
            **numbers,
            params=options.params,
            resume=options.resume,
            debug_rank=options.debug_rank,
            device=self.placement.device,
            hooks=not options.no_hooks,
            pending=tuple(pending),
            asked_lr=options.lr is not None,
            accumulates=".accumulate(" in words or "accelerator" not in words,
            own_length=select(routes.facts.own, ("steps", "epochs")),
            variables=routes.variables(pending, numbers),
        )

    def _runs_trainer(self) -> bool:
        return self.dialect is TRAINER or self.routes.runs_trainer

    def _accumulation(self) -> Accumulation:
        if self._is_accumulation_known() or self._counts_tokens():
            return Accumulation.ONE
        in_rank = self._runs_trainer() and not self.options.no_hooks
        return Accumulation.SET_IN_RANK if in_rank else Accumulation.UNKNOWN

    def _is_accumulation_known(self) -> bool:
        return self.program.calls_config or self.configs.accumulation_follows()

    def _counts_tokens(self) -> bool:
        """Whether tokens must be turned into steps with no word on the global batch."""
        options = self.options
        has_tokens = options.tokens or isinstance(options.warmup, str)
        return bool(has_tokens) and not (options.grad_accum or options.global_batch_size)

    def _check_tokens(self, numbers: Numbers) -> Iterator[Problem]:
        is_guess = not self._is_accumulation_known() and numbers.keys().isdisjoint(BATCH[1:])
        if self._counts_tokens() and is_guess and "batch_size" in numbers:
            yield warning(_GUESSED_ACCUMULATION, "grad_accum")

    def _with_own_batch(self, rewritten: RewriteResult, asked: Numbers) -> RewriteResult:
        """If no flag has a batch number, adds those of the code to the ones that were asked."""
        given = select(asked, BATCH)
        if (
            select(rewritten.numbers, BATCH) != given
            or not given.keys() <= rewritten.unapplied.keys()
        ):
            return rewritten
        dp = sources.data_parallel(rewritten.numbers, self.placement.world)
        own, is_one = self.routes.complete_batch(asked, dp)
        if "global_batch_size" not in given:  # which is divided up even if that takes a guess
            is_one &= not rewritten.unknown_accumulation
        unknown = not is_one and not self._counts_tokens()
        return replace(rewritten, numbers=rewritten.numbers | own, unknown_accumulation=unknown)

    def _rewrite(self, asked: Numbers) -> RewriteResult:
        def accumulations() -> list[object]:
            return [source.read("grad_accum") for source in self.configs.sources()]

        typed, typed_world = accumulations(), self.placement.typed_world
        result = rewrite(
            self.configs.sources, asked, self.context, typed_world, self._accumulation()
        )
        derived = typed[:1] != accumulations()[:1] and "grad_accum" not in asked
        only_in_program = not any(typed[1:]) and "grad_accum" not in self.configs.shared
        if derived and only_in_program and (label := self.settings.doubtful_accumulation()):
            return replace(result, problems=(*result.problems, checks.accumulation_per_rank(label)))
        return result

    def _soften(self, problem: Problem, asked: Numbers) -> Problem:
        """A value that only the program's own files hold may be one that it copes with."""
        own = problem.option not in asked and self.settings.is_off_line(problem.option)
        return replace(problem, level="warning") if own else problem

    def _assumptions(self, training: Training) -> Numbers:
        """A program that declares all its flags has its own defaults, and not a framework's."""
        own = self.settings.arguments.declared.complete
        return {} if own else sources.assumptions(self.configs.sources(), training)

    def _takes_resume_flag(self) -> bool:
        declared = self.settings.arguments.declared.find("--resume_from_checkpoint")
        return bool(declared) or self.settings.takes_trainer_flags

    def _resolve(self, numbers: Numbers, unknown_accumulation: bool) -> Resolved:
        if world := self.placement.world:
            nodes, unknown = self.placement.nodes, unknown_accumulation
            return resolve(Training(**numbers), world, nodes, unknown_accumulation=unknown)
        # With no number of ranks, only what does not depend on it can be derived and checked.
        bound = {*BATCH, *PARALLEL_SIZES, "tokens"}
        bound |= {"warmup"} if isinstance(numbers.get("warmup"), str) else set()
        free = resolve(Training(**without(numbers, bound)), 1)
        training = replace(free.training, **select(numbers, bound))
        return Resolved(training, None, free.problems)

    def _sharder(self, training: Training) -> str | None:
        """Returns "FSDP" or "DeepSpeed" if Accelerate will shard the model with one of them."""
        modes = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed"}
        if sharder := modes.get(str(self.configs.mode())):
            return sharder
        if self.dialect is TRAINER and self.configs.deepspeed():
            return "DeepSpeed"
        return "FSDP" if self.dialect is TRAINER and training.strategy == "fsdp" else None

    def _check_machine(self, training: Training, unapplied: Mapping[str, str]) -> Iterator[Problem]:
        """Reports what this machine lacks. In a plan for another machine these are warnings."""
        options, placement, sharder = self.options, self.placement, self._sharder(training)
        by_code = self.dialect is None or "strategy" in unapplied
        zero = str(options.strategy).startswith("zero") and by_code
        deepspeed = zero or sharder == "DeepSpeed" or self.configs.deepspeed() is not None
        lenient = self.dialect and self.dialect.lenient and not (options.precision or sharder)
        problems = [
            *placement.unavailable,
            *checks.unusable_gpus(self.machine, self.command.engine, options),
            *checks.files(self.command, self.program, self.cwd),
            *checks.packages(self.command, options, deepspeed),
            *check_versions(
                options, unapplied, placement, self.program, self.routes, self.context.version
            ),
            *checks.precision(training, placement, certain=not lenient),
        ]
        if sharder and placement.on_cpu:
            problems += checks.sharding_on_cpu(sharder, self.program)
        if not self.remote:
            problems += checks.kernel_memory(placement)
        for problem in problems:
            yield replace(problem, level="warning") if options.dry_run or self.remote else problem

    def _check_checkpoint(self, folder: str | None) -> Iterator[Problem]:
        resumes = self.options.resume and self.dialect is TRAINER and folder
        if resumes and not self.command.arguments.find("--resume_from_checkpoint"):
            yield warning(
                f"{folder} has no complete checkpoint. The job starts at step 0.", "resume"
            )

    def _adapt_to_cpu(self, training: Training) -> dict[str, str]:
        """Edits the command for CPU ranks, and returns the environment variables they need."""
        arguments = self.command.arguments
        if self.dialect is TRAINER and arguments.on("--bf16") and self.program.parses_for_trainer:
            with contextlib.suppress(Refused):
                arguments.switch("--use_cpu", True)  # or it refuses bf16
        if self._sharder(training) == "DeepSpeed" and (
            self.options.no_check or self.program.patches_accelerate
        ):
            return {}  # with the variable, DeepSpeed never engages, patched or not
        return {"ACCELERATE_USE_CPU": "true"}  # without it, each rank of Accelerate trains alone

    def _can_use_loopback(self) -> bool:
        """Whether nblaunch built the command, and no other machine must reach the launcher."""
        outside = self.command.engine.find("rdzv_endpoint", "mpirun_hostfile")
        return not self.command.typed and self.placement.nnodes == 1 and not outside

    def _launcher_changes(self) -> list[Change]:
        """The edits to the launcher's flags. In a built command, only overrides of its YAML."""
        changes = self.command.engine.changes
        return changes if self.command.typed else [change for change in changes if change.old]


def _scaled_accumulation(dp_change: tuple[int, int] | None) -> list[Change]:
    if dp_change is None:
        return []
    own = "the program's own"
    return [Change("accumulation", own, f"{own} × {Fraction(*dp_change)}")]


def _errors_first(problems: list[Problem]) -> list[Problem]:
    unique = {problem.message: problem for problem in problems}
    return sorted(unique.values(), key=lambda problem: problem.level != "error")
