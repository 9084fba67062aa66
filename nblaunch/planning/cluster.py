"""Plans a job that runs on other machines: a forecast here, and a spec for each node.

Only a node knows its own GPUs, Python and files. So each node makes its own plan, as if it had been
started by hand, and the forecast refuses only what no machine could run.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nblaunch.errors import OptionError
from nblaunch.launchers import slurm
from nblaunch.launchers.engine import DEFAULT_PORT
from nblaunch.launchers.hostfile import read_hosts
from nblaunch.planning.machine import Machine
from nblaunch.planning.planner import make_plan
from nblaunch.spec.arithmetic import BATCH
from nblaunch.spec.options import PARALLEL_SIZES, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import count
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder
from nblaunch.system.nvml import Gpu

_DEPEND_ON_RANKS = ("nproc", *BATCH, *PARALLEL_SIZES)


@dataclass(frozen=True, kw_only=True)
class ClusterShape:
    """The nodes of a job that runs over ssh or Slurm."""

    nnodes: int
    nproc: int | None  # None where it is each node's number of GPUs
    hosts: tuple[str, ...] = ()
    gpus: int | None = None  # on each node, if Slurm is asked for them
    allocation: str | None = None  # the Slurm job to run in, if no new one is submitted


@dataclass(frozen=True)
class NodeAssignment:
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


def shape_of(spec: Spec, environ: Mapping[str, str]) -> ClusterShape:
    """Returns the nodes that the options ask for. Raises OptionError if the options disagree."""
    options = spec.options
    flag = "--hosts" if options.hosts else "--slurm"
    if options.sbatch and not options.slurm:
        raise OptionError("--sbatch has no effect without --slurm. Add it.")
    if options.requeue and not options.slurm:
        raise OptionError("--requeue needs --slurm. Elsewhere, --max-restarts restarts a job.")
    if options.hosts and options.slurm:
        raise OptionError('Give --hosts or --slurm. To pick nodes, use --sbatch="--nodelist a,b".')
    if options.node_rank is not None:
        raise OptionError(f"{flag} numbers the nodes itself. Leave out --node-rank.")
    if isinstance(options.nnodes, str):
        raise OptionError(f"{flag} starts a fixed number of nodes. Start elastic ones by hand.")
    return _hosts_shape(spec) if options.hosts else _slurm_shape(options, environ)


def _hosts_shape(spec: Spec) -> ClusterShape:
    options = spec.options
    listed = read_hosts(options.hosts or (), spec.folder)
    hosts = tuple(listed)[: int(options.nnodes or len(listed))]
    if options.nnodes not in (None, len(hosts)):
        raise OptionError(f"--nnodes is {options.nnodes}, but --hosts has only {len(hosts)}.")
    slots = {host: size for host in hosts if (size := listed[host])}
    nproc = _ranks_per_node(options, len(hosts))
    fewest = min(slots, key=slots.__getitem__, default="")
    if slots and (nproc > slots[fewest] if nproc else max(slots.values()) > slots[fewest]):
        raise OptionError(
            f"Every host runs the same number of ranks, and {fewest} has only "
            f"{count(slots[fewest], 'slot')}. Use -n {slots[fewest]}."
        )
    return ClusterShape(nnodes=len(hosts), nproc=nproc or slots.get(fewest), hosts=hosts)


def _slurm_shape(options: Options, environ: Mapping[str, str]) -> ClusterShape:
    if not options.sbatch and (job := environ.get("SLURM_JOB_ID")):
        if options.requeue:
            raise OptionError(
                f"--requeue needs a Slurm job of its own, and this would run in job {job}. "
                'To submit a new job, add --sbatch="--nodes 1" or other flags of sbatch.'
            )
        allocated = int(environ.get("SLURM_JOB_NUM_NODES") or 1)
        if (nnodes := int(options.nnodes or allocated)) > allocated:
            raise OptionError(
                f"--nnodes is {nnodes}, but this runs in Slurm job {job}, which has {allocated}. "
                f'To submit a new job, use --sbatch="--nodes {nnodes}".'
            )
        return ClusterShape(nnodes=nnodes, nproc=_ranks_per_node(options, nnodes), allocation=job)
    request = slurm.read_request(options.sbatch)
    nnodes = int(options.nnodes or request.nodes or 1)
    if request.nodes not in (None, nnodes):
        raise OptionError(f"--nnodes is {nnodes}, but --sbatch asks for {request.nodes}. Keep one.")
    if request.gpus and request.gpus % nnodes:
        raise OptionError(
            f"{count(request.gpus, 'GPU')} do not divide among {nnodes} nodes. Use --gpus-per-node."
        )
    gpus = request.gpus_per_node or (request.gpus or 0) // nnodes
    nproc = _ranks_per_node(options, nnodes)
    if options.devices == "cpu" or not gpus:
        return ClusterShape(nnodes=nnodes, nproc=nproc)
    if nproc and nproc > gpus:
        raise OptionError(
            f"{nproc} ranks on each node need {nproc} GPUs, and --sbatch asks for {gpus}. "
            f"Use -n {gpus}, or ask for more."
        )
    return ClusterShape(nnodes=nnodes, nproc=nproc, gpus=gpus)


def _ranks_per_node(options: Options, nnodes: int) -> int | None:
    if (options.num_processes or 0) % nnodes:
        raise OptionError(f"{options.num_processes} ranks do not divide among {nnodes} nodes.")
    return options.nproc or (options.num_processes or 0) // nnodes or None


def for_node(spec: Spec, assignment: NodeAssignment) -> Spec:
    """Returns the spec that a user would launch by hand on that node."""
    values = assignment.variables()
    named = re.compile(r"\$(\{)?(" + "|".join(values) + r")(?(1)\}|\b)")

    def fill(text: str) -> str:
        return named.sub(lambda match: values[match[2]], text)

    options = spec.options
    env = {name: fill(value) for name, value in options.env.items()}
    options = replace(options, hosts=None, slurm=False, sbatch=None, env={**values, **env})
    options = replace(options, nnodes=assignment.nnodes, nproc=assignment.nproc, num_processes=None)
    if assignment.nnodes > 1:
        address, port = assignment.master_addr, assignment.master_port
        options = replace(options, node_rank=assignment.node, master_addr=address, master_port=port)
    target = replace(spec.target, args=tuple(map(fill, spec.target.args)))
    return replace(spec, target=target, options=options)


def forecast(spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    """Returns the plan of node 0, as far as this machine can know it."""
    options, shape = spec.options, shape_of(spec, environ)
    address = options.master_addr or next(iter(shape.hosts), "node-0")
    port = options.master_port or DEFAULT_PORT
    assignment = NodeAssignment(0, shape.nnodes, shape.nproc, address, port)
    # Slurm's nodes share our files, so what is missing here is an error. Hosts have their own.
    first, remote = for_node(spec, assignment), bool(shape.hosts)

    def plan_with(gpu_count: int) -> Plan:
        gpus = (Gpu(index=i, id=str(i), name="GPU", total_bytes=0) for i in range(gpu_count))
        node = Machine(python=machine.python, gpus=tuple(gpus), remote=remote)
        return make_plan(first, node, run, environ)

    chosen = options.devices if isinstance(options.devices, tuple) else ()
    plan = plan_with(shape.gpus or max(shape.nproc or 1, max(chosen, default=0) + 1))
    typed = not (shape.nproc or shape.gpus) and (plan.nproc or 1) > 1
    if typed and not chosen:
        plan = plan_with(plan.nproc or 1)
    size_known = typed or shape.nproc or shape.gpus or options.devices
    unknown = ["master_port", "cwd", "python"] if remote else ["master_port"]
    unknown += () if size_known else _DEPEND_ON_RANKS
    on_gpus = plan.device == "cuda" and (shape.gpus or chosen or machine.gpus)
    plan = replace(
        plan,
        device="cuda" if on_gpus else "cpu",
        gpus=(),
        problems=tuple(problem for problem in plan.problems if problem.option not in unknown),
    )
    if size_known:
        return plan
    asked = {name: getattr(options, name) for name in ("grad_accum", "global_batch_size")}
    if options.global_batch_size:
        asked["batch_size"] = options.batch_size
    return replace(plan, nproc=None, world_size=None, dp=None, **asked)
