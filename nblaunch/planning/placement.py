"""Where the ranks run: how many, on which nodes and devices, and on which port."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from nblaunch.engines.engine import SHARED_PORT, Engine
from nblaunch.errors import OptionError
from nblaunch.planning.command import Command
from nblaunch.planning.machine import Gpu
from nblaunch.spec.options import OPTIONS, Options
from nblaunch.spec.problems import Fix, Problem, count, error, warning
from nblaunch.spec.values import NODES

_PORTS = range(20000, 29000)  # below those that the system hands out


@dataclass
class Placement:
    nproc: int | None  # None where it is the number of GPUs of a machine that we cannot see
    nnodes: int | str
    typed_world: int | None  # what the command or its YAML asked for
    gpus: tuple[Gpu, ...]
    on_cpu: bool
    problems: list[Problem] = field(default_factory=list)
    absent: list[Problem] = field(default_factory=list)  # hardware that this machine lacks

    @property
    def nodes(self) -> int:
        return _least(self.nnodes)

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cpu" if self.on_cpu else "cuda"

    @property
    def world(self) -> int | None:
        return self.nproc and self.nproc * self.nodes


def _least(nnodes: int | str) -> int:
    return int(str(nnodes).partition(":")[0])


def place(command: Command, options: Options, visible: tuple[Gpu, ...]) -> Placement:
    """Apply the Where options to the launcher's flags."""
    engine = command.engine
    cpu = options.devices == "cpu" or engine.on("cpu") or engine.on("use_cpu") or not visible
    chosen = options.devices if isinstance(options.devices, tuple) else ()
    typed_nodes = _typed_nodes(engine)
    sized = command.typed or engine.find(engine.size_keys[0]) is not None
    ids = [] if cpu else [gpu.id for gpu in visible]
    pinned = engine.gpu_ids(ids)
    every = len(chosen or pinned or ids)
    typed = _typed_nproc(engine, every) if sized else every or 1
    nnodes = options.nnodes or len(options.hosts or ()) or typed_nodes
    shared = (options.num_processes or 0) // _least(nnodes)
    nproc = options.nproc or shared or typed
    typed_world = typed * _least(typed_nodes) if sized and typed else None
    placement = Placement(nproc, nnodes, typed_world, () if cpu else visible, cpu)
    if nproc and (not command.typed or (nproc, nnodes) != (typed, typed_nodes)):
        engine.place(nproc, nnodes)
    if chosen:
        engine.use_gpus([ids[i] if i < len(ids) else str(i) for i in chosen][:nproc])
    elif ids and not pinned and engine.gpu_ids() and len(ids) >= (nproc or 0):
        engine.use_gpus(ids[:nproc])  # by count alone, deepspeed takes GPUs from 0, visible or not
    _choose_gpus(placement, engine, chosen, visible)
    for option in ("node_rank", "master_addr", "max_restarts"):
        if (value := getattr(options, option)) is None:
            continue
        if option in engine.options:
            engine.choose(option, value)
        else:
            message = f"{engine.title} has nothing like {OPTIONS[option].flag}. Leave it out."
            placement.problems.append(error(message, option, Fix("Leave it out", {option: None})))
    if placement.nodes > 1 and engine.lacks_master() and not (options.hosts or options.slurm):
        message = f"On several nodes {engine.title} needs node 0's address. Give --master-addr."
        placement.absent.append(error(message, "master_addr"))
    placement.problems += _check_nodes(placement, engine, options)
    return placement


def _typed_nodes(engine: Engine) -> int | str:
    try:
        nnodes: int | str = NODES.read(engine.nnodes())
    except ValueError:
        origin = engine.origin(engine.size_keys[1])
        raise OptionError(f"{origin} is {engine.nnodes()!r}. It takes {NODES.expects}.") from None
    return nnodes


def _typed_nproc(engine: Engine, gpus: int) -> int | None:
    typed, cores = engine.nproc(), os.cpu_count() or 1
    words = {None: gpus or 1, "gpu": gpus or None, "xpu": None, "cpu": cores, "auto": gpus or cores}
    if typed in words:
        return words[typed]
    if typed and typed.isdecimal() and int(typed) > 0:
        return int(typed)
    key = engine.size_keys[0]
    raise OptionError(
        f"{engine.origin(key)} is {engine.get(key)!r}. It takes a whole number, with at least "
        "one rank for each node."
    )


def _choose_gpus(
    placement: Placement, engine: Engine, chosen: tuple[int, ...], visible: tuple[Gpu, ...]
) -> None:
    nproc, have = placement.nproc, count(len(visible), "GPU")
    on_cpu = Fix("Run on the CPU", {"devices": "cpu"})
    if nproc is None:
        message = "The command starts a rank for each GPU, and this machine has none."
        fix = Fix("Use 2 CPU ranks", {"nproc": 2})
        placement.absent.append(error(f"{message} Give -n for CPU ranks.", "nproc", fix))
    elif chosen and nproc > len(chosen):
        message = f"{count(nproc, 'rank')} need as many GPUs, and --devices names {len(chosen)}."
        placement.problems.append(_too_many(message, len(chosen)))
    elif chosen and max(chosen) >= len(visible):
        fix = Fix("Use every GPU", {"devices": None}) if visible else on_cpu
        advice = f"Choose among 0 to {len(visible) - 1}." if visible else "Use --devices cpu."
        message = f"There is no GPU {max(chosen)}: this machine shows {have}. {advice}"
        placement.absent.append(error(message, "devices", fix))
    elif chosen:
        placement.gpus = tuple(visible[index] for index in chosen)
    elif not placement.on_cpu:
        ids = engine.gpu_ids([gpu.id for gpu in visible])
        placement.gpus = tuple(gpu for gpu in visible if ids is None or gpu.id in ids)
        if ids and len(placement.gpus) < min(len(ids), len(visible)):
            message = f"The command takes GPUs {','.join(ids)}, and not all of them are visible."
            fix = Fix("Use the visible ones", {"devices": tuple(range(min(nproc, len(visible))))})
            placement.absent.append(error(f"{message} Give --devices.", "devices", fix))
        elif nproc > (most := len(placement.gpus)):
            message = f"{count(nproc, 'rank')} need as many GPUs, and this job can see {most}."
            placement.absent.append(_too_many(message, most, on_cpu))


def _too_many(message: str, most: int, *more: Fix) -> Problem:
    fix = Fix(f"Use {count(most, 'rank')}", {"nproc": most, "num_processes": None})
    return error(f"{message} Use -n {most}.", "nproc", fix, *more)


def _check_nodes(placement: Placement, engine: Engine, options: Options) -> Iterator[Problem]:
    nodes, total = placement.nodes, options.num_processes
    if total and placement.world != total:
        message = (
            f"--num-processes {total} is not {count(nodes, 'node')} × {placement.nproc} ranks."
        )
        fix = Fix(f"Use {placement.world}", {"num_processes": placement.world})
        yield error(f"{message} Use {placement.world}.", "num_processes", fix)
    if isinstance(placement.nnodes, str):
        fix = Fix(f"Use {count(nodes, 'node')}", {"nnodes": nodes})
        if engine.elastic:
            message = f"With {placement.nnodes} nodes the global batch is not fixed: it grows with"
            yield warning(f"{message} each node. The plan shows it for {nodes}.", "nnodes", fix)
        else:
            message = f"{engine.title} takes no range of nodes. Use a number, or torchrun."
            yield error(message, "nnodes", fix)
    elif engine.node_rank() >= nodes and engine.get("rdzv_backend") in (None, "static"):
        message = f"There is no node {engine.node_rank()} among {count(nodes, 'node')}."
        fix = Fix(f"Use {engine.node_rank() + 1} nodes", {"nnodes": engine.node_rank() + 1})
        yield error(f"{message} Nodes count from 0: check --nnodes.", "node_rank", fix)


def choose_port(
    engine: Engine, placement: Placement, options: Options, loopback: bool, seed: str
) -> Iterator[Problem]:
    """On one machine, keep a job off a port that is busy, or that every other job would take."""
    if options.master_port:
        engine.choose("master_port", options.master_port)
    port, alone = engine.port(), placement.nnodes == 1
    if options.hosts or options.slurm or engine.node_rank() or port == 0 or (loopback and not port):
        return
    if not alone or options.master_port:
        if _is_busy(port := port or SHARED_PORT):
            free = _free_port(seed)
            fix = Fix(f"Use port {free}", {"master_port": free})
            message = f"Port {port} is in use on this machine. Use --master-port {free}, say."
            # Nodes of a c10d rendezvous that share a machine also share its port.
            certain = not options.dry_run and (alone or engine.get("rdzv_backend") != "c10d")
            yield (error if certain else warning)(message, "master_port", fix)
    elif options.dry_run:
        if port and _is_busy(port):
            yield warning(f"Port {port} is in use, so a launch would take another.", "master_port")
    elif port is None or options.master_port == 0 or _is_busy(port):
        engine.choose("master_port", _free_port(seed))


def _is_busy(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
    except (OSError, OverflowError):
        return True
    return False


def _free_port(seed: str) -> int:
    """Jobs that start together find the same ports free, so each searches from its own place."""
    start = zlib.crc32(seed.encode()) % len(_PORTS)
    ports = (_PORTS[(start + offset) % len(_PORTS)] for offset in range(len(_PORTS)))
    return next(port for port in ports if not _is_busy(port))
