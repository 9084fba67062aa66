"""What a launcher needs of torch: its store, its timeout, and private parts for a warm start.

Without one of those parts, jobs start cold and say why.
"""

import inspect
import os
import socket
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nblaunch.compat.private import private
from nblaunch.compat.stdlib import after_import, callers
from nblaunch.spec.variables import SHUTDOWN_TIMEOUT

_FEATURE = "a warm start"
_API = "torch.distributed.elastic.multiprocessing.api"

# Modules that torch loads on first use, where a version has them. They only save time.
LAZY_MODULES = (
    "torch._dynamo",
    "torch.profiler._cupti_monitor",
    "torch.distributed.elastic.rendezvous.static_tcp_rendezvous",
    "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend",
)


def serve_store(listener: socket.socket) -> Any:
    """Starts a `TCPStore` on a bound socket. A later store on the same port shares its server."""
    import torch

    return torch.distributed.TCPStore(
        *listener.getsockname(),
        is_master=True,
        multi_tenant=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= (2, 8),  # before that, only the older server takes a socket
    )


def honor_shutdown_timeout() -> None:
    """An older torchrun does not read the variable, and kills its ranks 30 s after SIGTERM."""

    def patch(api: Any) -> None:
        close = api.PContext.close

        def close_later(self: Any, death_sig: object = None, timeout: int = 30) -> None:
            if isinstance(sys.exc_info()[1], api.SignalException):
                timeout = int(os.environ.get(SHUTDOWN_TIMEOUT, timeout))
            close(self, death_sig, timeout)

        if "timeout" in inspect.signature(close).parameters:
            api.PContext.close = close_later

    after_import(_API, patch)


def rehearse() -> None:
    """Runs the first steps of torchrun that change nothing, so that they are quicker next time."""
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    run.parse_args(["--master-port=0", "-m", "--", "program", "argument"])
    parse_rendezvous_endpoint("127.0.0.1:1", 0)
    socket.getfqdn("localhost")
    private("torch.distributed.elastic.events", "_get_or_create_logger", _FEATURE)()


def shorten_rendezvous(one_node: bool) -> None:
    """Takes two waits out of the c10d rendezvous, where this version has them.

    It names each of its events by `inspect.stack()`, which searches all loaded modules. And it
    begins with a random pause, so that many nodes do not all reach the store at once.
    """
    module = vars(import_module("torch.distributed.elastic.rendezvous.dynamic_rendezvous"))
    if "get_method_name" in module:
        module["get_method_name"] = lambda depth=2: [*callers(depth + 1)][-1].f_code.co_name
    if one_node and (delay := module.get("_delay")):
        module["_delay"] = lambda seconds: None if isinstance(seconds, tuple) else delay(seconds)


def bad_fork_check() -> Callable[[], bool]:
    """A function that says, in a forked child, whether its parent had touched CUDA."""
    check: Callable[[], bool] = private("torch.cuda", "_is_in_bad_fork", _FEATURE)
    return check


def remove_generated_module() -> bool:
    """Removes the module that an older torch writes to a temporary folder, if it has done so.

    It serves only `RemoteModule`. The first fork to exit would delete the folder for all others.
    """
    folder = getattr(sys.modules.get("torch.distributed.nn.jit.instantiator"), "_TEMP_DIR", None)
    if folder and folder.name in sys.path:
        sys.path.remove(folder.name)
        sys.modules.pop("_remote_module_non_scriptable", None)
        folder.cleanup()
    return bool(folder)
