"""Plans the job that an estimate is for. Its GPUs and its other nodes need not exist."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from nblaunch.compat.versions import ESTIMATE
from nblaunch.errors import LaunchError, OptionError
from nblaunch.planning.cluster import NodeAssignment, for_node, shape_of
from nblaunch.planning.command import Command, typed_command
from nblaunch.planning.machine import Machine, machine_for
from nblaunch.planning.planner import make_plan
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec, Target
from nblaunch.store.folder import RunFolder
from nblaunch.system.nvml import Gpu

_SMALLEST_GPU = 4 * 10**9  # bytes. Less than that is a budget for a CPU rank
_ADDRESS, _PORT = "127.0.0.1", 29500  # nothing connects to them
_OF_THE_MACHINE = ("devices", "master_addr", "master_port")  # errors that only a launch has
_ONLY_IN_A_JOB = ("resume", "output_dir", "debug_rank", "max_restarts", "panel", "dry_run")


@dataclass(frozen=True)
class EstimatePlan:
    plan: Plan  # of node 0
    command: Command  # the plan's, read again
    device_memory: int | None


def asks_for_gpus(options: Options) -> bool:
    """Whether an estimate is for GPUs even on a machine that has none."""
    is_gpu_size = (options.device_memory or 0) >= _SMALLEST_GPU
    return options.devices != "cpu" and (is_gpu_size or bool(options.devices))


def plan_for_estimate(
    spec: Spec, run: RunFolder, environ: Mapping[str, str], needs_gpus: bool
) -> EstimatePlan:
    """Raises OptionError if the plan has errors. `needs_gpus` is what the code has shown."""
    options = spec.options
    if options.group:
        raise LaunchError("An estimate cannot know what the ranks of a --group hold. Leave it out.")
    spec = spec.updated(**dict.fromkeys(_ONLY_IN_A_JOB))
    machine, cluster_gpus = machine_for(spec, environ), None
    if is_cluster := bool(options.hosts or options.slurm or options.sbatch):
        shape = shape_of(spec, environ)
        nproc, cluster_gpus = shape.nproc or shape.gpus, shape.gpus
        if not nproc and spec.target.form != "command":
            raise OptionError("An estimate cannot see how many GPUs a node has. Give -n.")
        spec = for_node(spec, NodeAssignment(0, shape.nnodes, nproc, _ADDRESS, _PORT))
    plan = make_plan(spec, machine, run, environ)
    cards = [gpu.total_bytes for gpu in machine.gpus if gpu.id in plan.gpus and not is_cluster]
    wants_gpus = needs_gpus or cluster_gpus or asks_for_gpus(options) or plan.device == "cuda"
    if plan.nproc and (wants_gpus or _errors(plan)):  # a CPU may lack fp16, or Accelerate's FSDP
        chosen = options.devices if isinstance(options.devices, tuple) else ()
        machine = replace(machine, python=_command_of(plan, environ).installation.python)
        assumed = _with_gpus(machine, max(plan.nproc, max(chosen, default=0) + 1))
        plan = make_plan(spec, assumed, run, environ)
    if (errors := _errors(plan)) and not (options.no_check and plan.world_size):
        raise OptionError("\n".join(errors))
    if (plan.pp or 1) > 1:
        raise LaunchError("An estimate runs only rank 0, and the stages of a pipeline differ.")
    command = _command_of(plan, environ)
    if reason := ESTIMATE.why_unavailable(command.installation.version):
        raise LaunchError(reason)
    return EstimatePlan(plan, command, options.device_memory or min(cards, default=None))


def _command_of(plan: Plan, environ: Mapping[str, str]) -> Command:
    target = Target(form="command", entry=plan.command[0], args=tuple(plan.command[1:]))
    return typed_command(Spec(target=target, folder=plan.cwd), target.entry, plan.cwd, environ)


def _errors(plan: Plan) -> list[str]:
    return [error.message for error in plan.errors if error.option not in _OF_THE_MACHINE]


def _with_gpus(machine: Machine, count: int) -> Machine:
    """More of the machine's first GPU, or of one that has bf16."""
    first = next(iter(machine.gpus), Gpu(index=0, id="0", name="GPU", total_bytes=0))
    card = Gpu(index=0, id="0", name=first.name, total_bytes=0, bf16=first.bf16)
    gpus = tuple(replace(card, index=number, id=str(number)) for number in range(count))
    return Machine(python=machine.python, gpus=gpus)
