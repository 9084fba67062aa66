"""What srun runs on each node: `python -m nblaunch.supervisor.slurm.task`."""

from __future__ import annotations

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import replace

from nblaunch.errors import Failure, LaunchError
from nblaunch.planning.cluster import Seat, shape_of
from nblaunch.store.files import write_record
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import NodeReport
from nblaunch.supervisor import network
from nblaunch.supervisor.member import run_node, seated
from nblaunch.supervisor.order import Order

ORDER = "NBLAUNCH_ORDER"  # it holds secrets, and Slurm keeps an environment private
ABORT, FOR_SCANCEL = "abort", "scancel"  # the request that ends every node's ranks, and a reason
_FOLDER_PATIENCE = 90.0  # NFS may show a new file a minute late
_LAST_WORDS = 1.0  # for the other nodes to report a failure that may have come first
_MARGIN = 10.0


def sealed(order: Order) -> str:
    """The order as the value of a variable. The rest of the environment travels by itself."""
    return base64.b64encode(zlib.compress(replace(order, environ={}).dumps())).decode()


def main() -> int:
    order = Order.loads(zlib.decompress(base64.b64decode(os.environ.pop(ORDER))))
    run, node, host = order.run, int(os.environ["SLURM_PROCID"]), socket.gethostname()
    if not run.manifest_file.exists():
        sys.exit(f"{host} does not see the run folder {run.path}.")
    os.umask(order.umask)
    write_record(run.node_file(node), NodeReport(host=host))
    code = _run(order, node, host)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if run.asked(ABORT) == FOR_SCANCEL:
        time.sleep(_MARGIN)  # so that Slurm's records say that the job was cancelled
    elif code:
        time.sleep(_LAST_WORDS)
        run.ask(ABORT)
        # Our exit makes srun kill the others, which have their grace first.
        _until(lambda: have_ended(run, _nnodes()), order.grace + _MARGIN)
    return 128 - code if code < 0 else code


def have_ended(run: RunFolder, nnodes: int | str) -> bool:
    return sum(report.exit_code is not None for report in run.nodes().values()) == nnodes


def _run(order: Order, node: int, host: str) -> int:
    try:
        own = seated(order, _seat(order, node), {**_gloo_interface(node), **os.environ})
        _require_gpus(order, own)
        return run_node(own, lambda: _must_stop(order.run)).exit_code
    except (LaunchError, OSError) as error:
        failure = Failure(kind="host-check", host=host, message=f"Node {host}: {error}")
        first = None if _must_stop(order.run) else failure
        write_record(order.run.node_file(node), NodeReport(host=host, exit_code=1, failure=first))
        return 1


def _must_stop(run: RunFolder) -> bool:
    try:  # a listing, since NFS remembers for long that a file was not there
        return ABORT in os.listdir(run.request_file(ABORT).parent)
    except FileNotFoundError:
        return True


def _nnodes() -> int:
    return int(os.environ["SLURM_NTASKS"])


def _seat(order: Order, node: int) -> Seat:
    """Node 0 picks the port, since only it can know a free one."""
    options, run = order.spec.options, order.run
    if node == 0:
        with network.listen(options.master_port) as listener:
            master = options.master_addr or socket.gethostname(), listener.getsockname()[1]
        run.ask("master", json.dumps(master))
    _until(lambda: _must_stop(run) or run.asked("master") is not None, _FOLDER_PATIENCE)
    if not (told := run.asked("master")):
        raise LaunchError("Node 0 has not named its port.")
    address, port = json.loads(told)
    return Seat(
        node=node, nnodes=_nnodes(), nproc=options.nproc, master_addr=address, master_port=port
    )


def _require_gpus(order: Order, own: Order) -> None:
    asked = order.spec.options.sbatch and shape_of(order.spec, {}).gpus
    if asked and own.plan.device == "cpu" and order.spec.target.form != "shell":
        raise LaunchError(
            "--sbatch asks for GPUs, and torch finds none. Install a build of torch that fits "
            "the node's driver, or give --devices cpu."
        )


def _gloo_interface(node: int) -> dict[str, str]:
    if network.has_routable_name():
        return {}
    listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    names = subprocess.run(listing, capture_output=True, text=True).stdout.split()
    return network.for_gloo(network.address_toward(names[node - 1])) if names[1:] else {}


def _until(condition: Callable[[], bool], patience: float) -> None:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.25)


if __name__ == "__main__":
    sys.exit(main())
