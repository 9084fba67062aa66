"""Makes an estimate: starts its process as rank 0 of the plan, and reads what that reports."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nblaunch.backends import environment
from nblaunch.backends.local.launcher import prepare
from nblaunch.client.submission import Submission
from nblaunch.compat import overlay
from nblaunch.diagnosis.kinds import classify
from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.diagnosis.tracebacks import first_user_frame, frames
from nblaunch.diagnosis.unapplied import unapplied
from nblaunch.errors import LaunchError
from nblaunch.estimation.protocol import EstimateReport, EstimateRequest, report_file
from nblaunch.launchers.accelerate import MODE
from nblaunch.launchers.invocations import DEEPSPEED, OLD_TORCHRUN
from nblaunch.planning.estimate_plan import EstimatePlan, plan_for_estimate
from nblaunch.planning.shell import call_spec
from nblaunch.spec import variables
from nblaunch.spec.codec import to_json
from nblaunch.spec.estimate import Estimate, allowance
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.options import Options
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec
from nblaunch.store.events import Raised, RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import bytes_of, read_record, size_of
from nblaunch.system.processes import ProcessId, all_processes
from nblaunch.system.termination import terminate
from nblaunch.system.waiting import wait_until

_START = "from nblaunch.estimation.main import main; main()"  # `__main__` is the program's
_LAST_OUTPUT = 2000  # bytes, to show from a program that has exited with no exception
_NEEDED_GPUS = "The code needs CUDA, so the figures are for GPUs, which this job would not have."
_OF_A_PROBE = (variables.RUNTIME_DIR, variables.HOLD, variables.NEEDS_LAUNCHER, variables.RELAY)
_OF_TORCHRUN = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), "0"),
    "TORCHELASTIC_RUN_ID": "estimate",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
}
_VARIABLES = {
    **dict.fromkeys(variables.VISIBILITY, ""),
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTORCH_JIT": "0",
    "DS_ACCELERATOR": "cpu",  # or DeepSpeed looks for CUDA's compiler at its import
}


class EstimateCancelled(LaunchError):
    """The caller ended an estimate before it had a result."""


class _NeedsGpus(LaunchError):
    """The program has failed on a CPU, at a line that asks for CUDA."""


def estimate_submission(
    submission: Submission, options: Options, cancel: threading.Event | None = None
) -> Estimate:
    """Blocks, in any thread. Setting `cancel` ends the process, and raises EstimateCancelled."""
    spec, cancel = replace(submission.spec, options=options), cancel or threading.Event()
    environ = {**os.environ, **(submission.origin.variables if submission.origin else {})}
    if spec.target.form in ("shell", "program"):
        spec, environ = _launcher_call(submission, spec)
    try:
        return _estimate(submission, spec, environ, cancel, needs_gpus=False)
    except _NeedsGpus:
        found = _estimate(submission, spec, environ, cancel, needs_gpus=True)
        return replace(found, notes=(_NEEDED_GPUS, *found.notes))


def _launcher_call(submission: Submission, spec: Spec) -> tuple[Spec, dict[str, str]]:
    """A bash script is run as far as its first call of a launcher, as for a dry run."""
    plan = submission.plan(spec.options)
    if (call := submission.launcher_call()) is None:
        reasons = " ".join(problem.message for problem in plan.problems)
        raise LaunchError(f"There is no estimate without a call of a launcher. {reasons}")
    own = {name: value for name, value in call.environ.items() if name not in _OF_A_PROBE}
    return call_spec(spec, call, {}).updated(python=call.python), own


def _estimate(
    submission: Submission,
    spec: Spec,
    environ: Mapping[str, str],
    cancel: threading.Event,
    needs_gpus: bool,
) -> Estimate:
    """The run folder is a temporary one, so no list of jobs has it."""
    with tempfile.TemporaryDirectory(prefix="nblaunch-estimate-") as folder:
        run = RunFolder(Path(folder, "estimate"))
        planned = plan_for_estimate(spec, run, environ, needs_gpus)
        plan, python = planned.plan, planned.command.installation.python
        run.create()
        prepare(plan)
        if submission.ship:
            submission.ship(run.code)
        words = [python, "-c", _START, to_json(_request(planned))]
        env = _environment(planned, run, environ)
        code = _run(words, env, plan.cwd, run, cancel, spec.options.time_limit)
        mask = Masker(known_secrets(spec, environ))
        report = read_record(report_file(run), EstimateReport) or _failure(run, code)
        if report.parts is not None:
            return _result(report.parts, report, planned, spec.options, run)
        kind = classify(report.refusal)
        may_use_gpus = plan.device == "cpu" and spec.options.devices != "cpu" and not needs_gpus
        if may_use_gpus and kind and kind.name == "no-gpu":
            raise _NeedsGpus
        line = report.line and f"\n  at {report.line}"
        raise LaunchError(mask(f"There is no estimate. {report.refusal}{line}"))


def _request(planned: EstimatePlan) -> EstimateRequest:
    command, engine, plan = planned.command, planned.command.engine, planned.plan
    if engine.on("no_python"):
        raise LaunchError("An estimate can only follow a Python program. Leave out --no-python.")
    rank_flag = []
    if command.launcher is OLD_TORCHRUN and not engine.on("use_env"):
        rank_flag = ["--local-rank=0"]
    elif command.launcher is DEEPSPEED and not engine.on("no_local_rank"):
        rank_flag = ["--local_rank=0"]
    return EstimateRequest(
        entry=command.entry,
        is_module=command.is_module,
        args=[*rank_flag, *command.arguments.words()],
        accelerate=plan.command[len(command.head) :] if plan.engine == "accelerate" else None,
        gpus=(plan.nproc or 1) if plan.device == "cuda" else 0,
        device_memory=planned.device_memory,
        parent=ProcessId.of(os.getpid()),
    )


def _environment(
    planned: EstimatePlan, run: RunFolder, environ: Mapping[str, str]
) -> dict[str, str]:
    """That of rank 0, with no GPU, and with the output folder inside the run folder."""
    plan, engine = planned.plan, planned.command.engine
    config = replace(RankConfig.from_env(plan.env), output_dir=str(run.path / "output"))
    place = {
        **_OF_TORCHRUN,
        "WORLD_SIZE": str(plan.world_size),
        "LOCAL_WORLD_SIZE": str(plan.nproc),
    }
    is_alone = plan.world_size == 1 and not plan.loopback and engine.get(MODE) in (None, "NO")
    if plan.engine == "accelerate" and is_alone:  # it starts that rank without torchrun, or DDP
        place = {"ACCELERATE_DYNAMO_BACKEND": "NO"}
    own = {variables.RUN: str(run.path), variables.LAUNCH: "0", "PWD": plan.cwd}
    own |= {name: environ[name] for name in (overlay.RECORD, overlay.ROOT) if name in environ}
    env = environment.inherited({**environ, **plan.env})
    return {**env, **config.to_env(), **_VARIABLES, **place, **own}


def _run(
    words: list[str],
    env: Mapping[str, str],
    cwd: str,
    run: RunFolder,
    cancel: threading.Event,
    time_limit: float | None,
) -> int:
    """Returns the exit code. Nothing that the process has started outlives this call."""
    with run.log("rank-0").open("ab") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(words, env=env, cwd=cwd, start_new_session=True, **streams)
    try:
        in_time = wait_until(lambda: process.poll() is not None or cancel.is_set(), time_limit)
    finally:
        terminate(lambda: [each.id for each in all_processes() if each.pgid == process.pid])
        process.wait()
    if cancel.is_set():
        raise EstimateCancelled("The estimate was cancelled.")
    if not in_time:
        raise LaunchError(
            "There is no estimate. The program has not made two optimizer steps within its time "
            f"limit of {time_limit:g} s."
        )
    return process.returncode


def _failure(run: RunFolder, code: int) -> EstimateReport:
    """For a process that has left no report."""
    if raised := RankEvents(run).refresh().last(Raised).get(0):
        line = first_user_frame(reversed(frames(raised.traceback)))
        return EstimateReport(
            refusal=f"The program has raised {raised.message}", line=str(line or "")
        )
    log = run.log("rank-0")
    output = bytes_of(log, offset=max(0, size_of(log) - _LAST_OUTPUT)).decode(errors="replace")
    end = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
    return EstimateReport(refusal=f"The program has ended {end}.\n{output}".strip())


def _result(
    parts: dict[str, int],
    report: EstimateReport,
    planned: EstimatePlan,
    options: Options,
    run: RunFolder,
) -> Estimate:
    plan, ranks, stage = planned.plan, RankEvents(run).refresh(), report.zero_stage
    observed = TrainingReports(run, ranks).observed()
    if stage is not None:
        observed = replace(observed, strategy=f"zero{stage}" if stage else "ddp")
    missed = unapplied(options, [plan], ranks, observed)
    for name in ("lr", "min_lr", "schedule", "warmup", "steps", "epochs", "tokens"):
        missed.pop(name, None)  # the memory is the same
    # A loop with no DataLoader shows no batch numbers, but it may have taken those that were asked.
    taken = {name: value for name, value in options.numbers().items() if name not in missed}
    world_size = plan.world_size or 1
    return Estimate(
        parts=parts,
        flops_per_step=report.flops_per_step,
        device=plan.device,
        device_memory=planned.device_memory,
        allowance_bytes=allowance(plan.device, world_size, sum(parts.values())),
        batch_size=observed.batch_size or taken.get("batch_size"),
        grad_accum=observed.grad_accum or taken.get("grad_accum"),
        world_size=world_size,
        strategy=observed.strategy,
        precision=observed.precision,
        by_formula=stage is not None,
        notes=(*missed.values(), *report.notes),
    )
