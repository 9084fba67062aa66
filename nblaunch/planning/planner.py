"""Makes the plan for a spec."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from nblaunch.engines import torchrun
from nblaunch.planning.machine import Machine
from nblaunch.spec import variables
from nblaunch.spec.arithmetic import resolve
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder


def make_plan(spec: Spec, machine: Machine, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    """`run` need not exist yet. `environ` is the caller's, without `--env`."""
    options, target = spec.options, spec.target
    cwd = os.path.join(spec.folder, os.path.expanduser(options.cwd)) if options.cwd else spec.folder
    gpus = () if options.devices == "cpu" else machine.gpus
    nnodes = options.nnodes or 1
    nodes = int(str(nnodes).partition(":")[0])
    nproc = options.nproc or (options.num_processes or 0) // nodes or len(gpus) or 1
    resolved = resolve(options, nproc * nodes, nodes)
    output_dir = os.path.join(cwd, options.output_dir or f"nblaunch-output/{run.path.name}")
    config = {
        **resolved.training.numbers(),
        "params": options.params,
        "device": "cuda" if gpus else "cpu",
        "output_dir": output_dir,
        "resume": options.resume,
        "debug_rank": options.debug_rank,
    }
    env = {} if gpus else {"ACCELERATE_USE_CPU": "true"}
    program = {
        "script": [target.entry],
        "module": ["-m", target.entry],
    }.get(target.form, ["-m", "nblaunch.rank.main", str(run.code)])
    return Plan(
        **resolved.training.numbers(),
        engine="torchrun",
        command=torchrun.command(machine.python, options, nproc, [*program, *target.args]),
        entry=target.entry,
        cwd=cwd,
        env={**env, **options.env, variables.CONFIG: json.dumps(config)},
        nproc=nproc,
        nnodes=nnodes,
        node_rank=options.node_rank or 0,
        world_size=nproc * nodes,
        dp=resolved.dp,
        device="cuda" if gpus else "cpu",
        gpus=tuple(gpu.id for gpu in gpus),
        loopback=nnodes == 1,
        output_dir=output_dir,
        problems=resolved.problems,
    )
