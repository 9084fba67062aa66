"""Runs the launcher of a one-node job so that it listens only on 127.0.0.1, on a reserved port.

    python -m nblaunch.launchers.loopback torch.distributed.run ARGS
    python -m nblaunch.launchers.loopback accelerate.commands.launch ARGS

torchrun's store listens on every interface whatever its flags say. So we start the store, on a
socket that we bound, and torchrun's own multi-tenant store then joins it.
"""

import functools
import gc
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from nblaunch.compat.accelerate import route_accelerate
from nblaunch.compat.torchrun import serve_store
from nblaunch.system.garbage import collector_paused

ADDRESS = "127.0.0.1"


def wrap(command: Sequence[str]) -> list[str]:
    """Rewrites `python -m LAUNCHER ARGS` so that it runs through this module."""
    return [command[0], "-m", __name__, *command[2:]]


def main() -> None:
    with collector_paused():
        from torch.distributed import run

        gc.freeze()  # or the next collections would scan all that was imported

    argv = sys.argv[1:]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if argv[0] == run.__name__:
        args = run.parse_args(["--master-port=0", *argv[1:]])  # an older torch's default is 29500
        _run_torchrun(run.run, args, args.master_port)
    else:
        _run_accelerate(argv[1:])


def _run_accelerate(argv: Sequence[str]) -> None:
    from accelerate.commands import launch

    args = launch.launch_command_parser().parse_args(list(argv))
    # A single rank also needs torchrun, or it has no RANK variable.
    route_accelerate(functools.partial(_run_torchrun, port=args.main_process_port), not args.cpu)
    args.main_process_port = 0  # or it would warn of a busy port that it will not use
    launch.launch_command(args)


def _run_torchrun(run: Callable[[Any], None], args: Any, port: int | None) -> None:
    store = serve_store(socket.create_server((ADDRESS, port or 0)))
    args.standalone, args.rdzv_backend, args.rdzv_endpoint = False, "static", ""
    args.master_addr, args.master_port = ADDRESS, store.port
    run(args)


if __name__ == "__main__":
    main()
