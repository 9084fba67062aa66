"""Runs a one-machine launcher so that it listens on 127.0.0.1 only, on a port nobody can take.

    python -m nblaunch.engines.loopback torch.distributed.run ARGS
    python -m nblaunch.engines.loopback accelerate.commands.launch ARGS

torchrun's store listens on every interface whatever its flags say. So we start the store, on a
socket that we bound, and torchrun's own multi-tenant store then joins it.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

ADDRESS = "127.0.0.1"


def wrap(command: Sequence[str]) -> list[str]:
    """`python -m LAUNCHER ARGS`, as run through this module."""
    return [command[0], "-m", __name__, *command[2:]]


def main(argv: Sequence[str]) -> None:
    """`argv` is the launcher's module and then its arguments."""
    from torch.distributed import run

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if argv[0] == run.__name__:
        args = run.parse_args(["--master-port=0", *argv[1:]])  # an older torch's default is 29500
        _run(run.run, args.master_port, args)
    else:
        _accelerate(argv[1:])


def _accelerate(argv: Sequence[str]) -> None:
    """Accelerate's own launcher, up to where it hands over to torchrun."""
    from accelerate.commands import launch
    from torch.distributed import run

    args = launch.launch_command_parser().parse_args(list(argv))
    run.run = functools.partial(_run, run.run, args.main_process_port)
    args.main_process_port = 0  # or it would warn of a busy port that it will not use
    if not args.cpu:
        launch.simple_launcher = launch.multi_gpu_launcher  # so that a lone rank has a RANK too
    launch.launch_command(args)


def _run(run: Callable[[Any], None], port: int | None, args: Any) -> None:
    store = _serve(port or 0)
    args.standalone, args.rdzv_backend, args.rdzv_endpoint = False, "static", ""
    args.master_addr, args.master_port = ADDRESS, store.port
    run(args)


def _serve(port: int) -> Any:
    from torch.distributed import TCPStore

    listener = socket.create_server((ADDRESS, port))
    return TCPStore(
        ADDRESS,
        listener.getsockname()[1],
        is_master=True,
        multi_tenant=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
