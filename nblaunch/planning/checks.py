"""What would keep a plan from running as asked: on this machine, or in this program."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping

from nblaunch.dialects.dialect import Dialect
from nblaunch.dialects.plain import PLAIN
from nblaunch.planning.command import Command
from nblaunch.planning.placement import Placement
from nblaunch.planning.program import Program
from nblaunch.spec.options import OPTIONS, Options, Training
from nblaunch.spec.problems import Fix, Problem, error, use, warning

_GIB = 1 << 30


def files(command: Command, program: Program, cwd: str) -> Iterator[Problem]:
    """The first thing that is missing: each one hides those after it."""
    python, start = command.installation.python, command.head[0]
    if not os.path.isdir(cwd):
        yield error(f"There is no folder {cwd}. Check --cwd.", "cwd")
    elif not shutil.which(os.path.join(cwd, start) if os.sep in start else start):
        option = "python" if start == python else None
        yield error(f"{start} is not a program that can be run. Check the path.", option)
    else:
        yield from program.missing()


def packages(command: Command, options: Options, uses_deepspeed: bool) -> Iterator[Problem]:
    python = command.installation.python
    needs = {
        "torch": "The job",
        **{name: command.engine.title for name in [command.launcher.package] if name != "torch"},
        **({"deepspeed": "ZeRO"} if uses_deepspeed else {}),
        **({"debugpy": "--debug-rank"} if options.debug_rank is not None else {}),
    }
    for package, user in needs.items():
        if not command.installation.has(package) and shutil.which(python):
            zero = user == "ZeRO"
            message = f"{user} needs {package}, which {python} does not have."
            advice = f"Install it: {python} -m pip install {package}"
            fixes = use("strategy", "fsdp", "ddp") if zero else ()
            yield error(f"{message} {advice}", "strategy" if zero else None, *fixes)


def precision(training: Training, placement: Placement, certain: bool) -> Iterator[Problem]:
    """`certain` is false for a program that may deal with it in a way of its own."""
    old = [gpu.name for gpu in placement.gpus if not gpu.bf16]
    if training.precision == "fp16" and placement.on_cpu:
        lack, others = "fp16 training needs a GPU, and these ranks run on a CPU.", ("bf16", "fp32")
    elif training.precision == "bf16" and old:
        lack, others = f"The {old[0]} has no bf16.", ("fp16", "fp32")
    else:
        return
    message = f"{lack} Use --precision {' or '.join(others)}."
    yield (error if certain else warning)(message, "precision", *use("precision", *others))


def sharding_on_cpu(what: str, program: Program) -> Iterator[Problem]:
    """For a job that gets FSDP or DeepSpeed, `what`, through Accelerate on CPU ranks."""
    message = f"On a CPU, Accelerate silently runs something else in place of {what}."
    if program.patches_accelerate:
        yield warning(
            f"{message} This program patches Accelerate, so it runs as it is.", "strategy"
        )
    elif program.may_use_accelerate and not program.shards_by_config:
        advice = (
            "Use --strategy ddp, or get the Accelerator from nblaunch.config().accelerator(), "
            "which does shard on a CPU. If the program patches Accelerate, give --no-check."
        )
        yield error(f"{message} {advice}", "strategy", *use("strategy", "ddp"))


def kernel_memory(placement: Placement) -> Iterator[Problem]:
    for gpu in placement.gpus:
        if gpu.held_bytes:
            yield warning(
                f"This kernel holds {gpu.held_bytes / _GIB:.1f} GiB of GPU {gpu.index}, which the "
                "job cannot use. Delete its tensors and call torch.cuda.empty_cache(), or "
                "restart it.",
                "devices",
            )


def uncarried(
    left: Mapping[str, str], dialect: Dialect | None, entry: str, program: Program
) -> Iterator[Problem]:
    """The options that no flag or config file carries, each with the reason if there is one."""
    if not left:
        return
    unknown = []
    for option, reason in left.items():
        flag, fix = OPTIONS[option].flag, Fix("Leave it out", {option: None})
        if program.reads_config:
            if reason:
                message = f"{flag} reaches {entry} only through nblaunch.config(): {reason}."
                yield warning(message, option, fix)
        elif dialect or reason:
            whom = entry if dialect in (None, PLAIN) else f"{entry} ({dialect and dialect.name})"
            cause = reason or "it has no flag for that"
            advice = "Leave it out, or have the program read it from nblaunch.config()."
            yield error(f"{flag} cannot be passed to {whom}: {cause}. {advice}", option, fix)
        else:
            unknown.append(option)
    if unknown:
        flags = ", ".join(OPTIONS[option].flag for option in unknown)
        message = f"{flags} will have no effect unless {entry} reads nblaunch.config():"
        yield warning(f"{message} it has no flags that are known to carry that.", unknown[0])


def kept_batch(typed: int | None, now: int | None) -> Iterator[Problem]:
    if typed and now and typed != now:
        yield warning(
            f"The global batch changes from {typed} to {now}, as accumulation cannot make up for "
            "the new number of ranks. Give --global-batch-size, or adjust --lr.",
            "global_batch_size",
        )
