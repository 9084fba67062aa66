"""The torchrun command for a program."""

from __future__ import annotations

from collections.abc import Sequence

from nblaunch.spec.options import Options


def command(python: str, options: Options, nproc: int, program: Sequence[str]) -> list[str]:
    """`program` is a script or `-m module`, and then its arguments."""
    flags = {
        "--nnodes": options.nnodes or 1,
        "--nproc-per-node": nproc,
        "--node-rank": options.node_rank,
        "--master-addr": options.master_addr,
        "--master-port": options.master_port or None,
        "--max-restarts": options.max_restarts,
    }
    words = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    # Without `--`, torchrun takes a program's `--log` for an abbreviation of its own flags.
    module = ["-m"] if program[0] == "-m" else []
    return [
        *(python, "-m", "torch.distributed.run", *words, *options.launcher_flags),
        *(*module, "--", *program[len(module) :]),
    ]
