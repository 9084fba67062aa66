"""Plans for jobs on other machines: a forecast made here, and the spec that each node plans from.

Only a node knows its GPUs, its Python and its files. So each plans for itself, as if it had been
started by hand, and the forecast refuses only what no machine could run.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nblaunch.engines import slurm
from nblaunch.engines.engine import SHARED_PORT
from nblaunch.errors import OptionError
from nblaunch.planning.hosts import read_hosts
from nblaunch.planning.machine import Gpu, Machine
from nblaunch.planning.planner import make_plan
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import count
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder

_BY_RANKS = ("nproc", "batch_size", "grad_accum", "global_batch_size", "tp", "pp", "cp", "ep")


@dataclass(frozen=True, kw_only=True)
class Shape:
    nnodes: int
    nproc: int | None  # None where it is each node's number of GPUs
    hosts: tuple[str, ...] = ()
    gpus: int | None = None  # on each node, if Slurm is asked for them
    allocation: str | None = None  # the Slurm job to run in, if no new one is submitted


@dataclass(frozen=True, kw_only=True)
class Seat:
    """One node's place in a job."""

    node: int
    nnodes: int
    nproc: int | None
    master_addr: str
    master_port: int

    def variables(self) -> dict[str, str]:
        return {
            "NODE_RANK": str(self.node),
            "NNODES": str(self.nnodes),
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": str(self.master_port),
        }


def is_remote(options: Options) -> bool:
    return bool(options.hosts or options.slurm or options.sbatch)


def nodes_of(spec: Spec, environ: Mapping[str, str]) -> int | str:
    return shape_of(spec, environ).nnodes if is_remote(spec.options) else spec.options.nnodes or 1


def shape_of(spec: Spec, environ: Mapping[str, str]) -> Shape:
    """The nodes that the options ask for. It raises OptionError if they disagree."""
    options = spec.options
    way = "--hosts" if options.hosts else "--slurm"
    if options.sbatch and not options.slurm:
        raise OptionError("--sbatch has no effect without --slurm. Add it.")
    if options.hosts and options.slurm:
        raise OptionError('Give --hosts or --slurm. To pick nodes, use --sbatch="--nodelist a,b".')
    if options.node_rank is not None:
        raise OptionError(f"{way} numbers the nodes itself. Leave out --node-rank.")
    if isinstance(options.nnodes, str):
        raise OptionError(f"{way} starts a fixed number of nodes. Start elastic ones by hand.")
    return _of_hosts(spec) if options.hosts else _of_slurm(options, environ)


def _of_hosts(spec: Spec) -> Shape:
    options = spec.options
    listed = read_hosts(options.hosts or (), spec.folder)
    hosts = tuple(listed)[: int(options.nnodes or len(listed))]
    if options.nnodes not in (None, len(hosts)):
        raise OptionError(f"--nnodes is {options.nnodes}, but --hosts has only {len(hosts)}.")
    slots = {host: size for host in hosts if (size := listed[host])}
    nproc = _ranks(options, len(hosts))
    fewest = min(slots, key=slots.__getitem__, default="")
    if slots and (nproc > slots[fewest] if nproc else max(slots.values()) > slots[fewest]):
        raise OptionError(
            f"Every host runs the same number of ranks, and {fewest} has only "
            f"{count(slots[fewest], 'slot')}. Use -n {slots[fewest]}."
        )
    return Shape(nnodes=len(hosts), nproc=nproc or slots.get(fewest), hosts=hosts)


def _of_slurm(options: Options, environ: Mapping[str, str]) -> Shape:
    if not options.sbatch and (job := slurm.allocation(environ)):
        held = int(environ.get("SLURM_JOB_NUM_NODES") or 1)
        if (nnodes := int(options.nnodes or held)) > held:
            raise OptionError(
                f"--nnodes is {nnodes}, but this runs in Slurm job {job}, which has {held}. "
                f'To submit a new job, use --sbatch="--nodes {nnodes}".'
            )
        return Shape(nnodes=nnodes, nproc=_ranks(options, nnodes), allocation=job)
    request = slurm.read_request(options.sbatch)
    nnodes = int(options.nnodes or request.nodes or 1)
    if request.nodes not in (None, nnodes):
        raise OptionError(f"--nnodes is {nnodes}, but --sbatch asks for {request.nodes}. Keep one.")
    if request.gpus and request.gpus % nnodes:
        raise OptionError(
            f"{count(request.gpus, 'GPU')} do not divide among {nnodes} nodes. Use --gpus-per-node."
        )
    gpus = request.gpus_per_node or (request.gpus or 0) // nnodes
    nproc = _ranks(options, nnodes)
    if options.devices == "cpu" or not gpus:
        return Shape(nnodes=nnodes, nproc=nproc)
    if nproc and nproc > gpus:
        raise OptionError(
            f"{nproc} ranks on each node need {nproc} GPUs, and --sbatch asks for {gpus}. "
            f"Use -n {gpus}, or ask for more."
        )
    return Shape(nnodes=nnodes, nproc=nproc, gpus=gpus)


def _ranks(options: Options, nnodes: int) -> int | None:
    if (options.num_processes or 0) % nnodes:
        raise OptionError(f"{options.num_processes} ranks do not divide among {nnodes} nodes.")
    return options.nproc or (options.num_processes or 0) // nnodes or None


def for_node(spec: Spec, seat: Seat) -> Spec:
    """What someone would launch by hand on that node."""
    values = seat.variables()
    named = re.compile(r"\$(\{)?(" + "|".join(values) + r")(?(1)\}|\b)")

    def fill(text: str) -> str:
        return named.sub(lambda match: values[match[2]], text)

    options = spec.options
    env = {name: fill(value) for name, value in options.env.items()}
    options = replace(options, hosts=None, slurm=False, sbatch=None, env={**values, **env})
    options = replace(options, nnodes=seat.nnodes, nproc=seat.nproc, num_processes=None)
    if seat.nnodes > 1:
        address, port = seat.master_addr, seat.master_port
        options = replace(options, node_rank=seat.node, master_addr=address, master_port=port)
    target = replace(spec.target, args=tuple(map(fill, spec.target.args)))
    return replace(spec, target=target, options=options)


def forecast(spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    """Node 0's plan, as far as it can be known from here."""
    options, shape = spec.options, shape_of(spec, environ)
    seat = Seat(
        node=0,
        nnodes=shape.nnodes,
        nproc=shape.nproc,
        master_addr=options.master_addr or next(iter(shape.hosts), "node-0"),
        master_port=options.master_port or SHARED_PORT,
    )
    # Slurm's nodes share our files, so what is missing here is an error. Hosts have their own.
    first = for_node(spec, seat).updated(hosts=shape.hosts or None)

    def plan_with(gpus: int) -> Plan:
        cards = tuple(Gpu(index=i, id=str(i), name="GPU", total_bytes=0) for i in range(gpus))
        return make_plan(first, replace(machine, gpus=cards), run, environ)

    chosen = options.devices if isinstance(options.devices, tuple) else ()
    plan = plan_with(shape.gpus or max(shape.nproc or 1, max(chosen, default=0) + 1))
    typed = not (shape.nproc or shape.gpus) and (plan.nproc or 1) > 1
    if typed and not chosen:
        plan = plan_with(plan.nproc or 1)
    sized = typed or shape.nproc or shape.gpus or options.devices
    unknown = {
        "master_port",
        *(("cwd", "python") if shape.hosts else ()),
        *(() if sized else _BY_RANKS),
    }
    on_gpus = plan.device == "cuda" and (shape.gpus or chosen or machine.gpus)
    plan = replace(
        plan,
        device="cuda" if on_gpus else "cpu",
        gpus=(),
        problems=tuple(problem for problem in plan.problems if problem.option not in unknown),
    )
    if sized:
        return plan
    asked = {name: getattr(options, name) for name in ("grad_accum", "global_batch_size")}
    if options.global_batch_size:
        asked["batch_size"] = options.batch_size
    return replace(plan, nproc=None, world_size=None, dp=None, **asked)
