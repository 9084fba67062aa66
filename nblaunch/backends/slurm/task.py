"""What srun runs on each node: `python -m nblaunch.backends.slurm.task`."""

import base64
import functools
import os
import socket
import subprocess
import sys
import time
import zlib
from dataclasses import replace

from nblaunch.backends.cluster import LATE_FAILURES, drive_node, node_payload
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.slurm import allocations
from nblaunch.backends.slurm.allocations import (
    ABORT,
    ADOPTED,
    FOR_SCANCEL,
    SlurmAllocation,
    have_ended,
)
from nblaunch.backends.slurm.ending import AllocationEnd
from nblaunch.backends.slurm.outcomes import notify_outcome
from nblaunch.backends.slurm.signals import TaskSignals, run_in_orphan
from nblaunch.errors import Failure, LaunchError
from nblaunch.launchers import slurm
from nblaunch.planning.cluster import NodeAssignment, shape_of
from nblaunch.spec import variables
from nblaunch.spec.codec import from_json, to_json
from nblaunch.store.records import NodeReport
from nblaunch.system import locks, network
from nblaunch.system.files import stat_of, write_record
from nblaunch.system.log import start_logging
from nblaunch.system.waiting import wait_until

_PAYLOAD = "NBLAUNCH_ORDER"  # it holds secrets, and Slurm keeps an environment private
_FILE_TIMEOUT = 90.0  # NFS may show a new file a minute late
_MARGIN = 10.0
_LONGER_THAN_ANY_GRACE = "86400"  # seconds


def payload_variable(payload: JobPayload) -> dict[str, str]:
    """Slurm passes on the rest of the environment by itself, also after a requeue."""
    text = to_json(replace(payload, environ={}))
    return {_PAYLOAD: base64.b64encode(zlib.compress(text.encode())).decode()}


def main() -> int:
    payload = from_json(JobPayload, zlib.decompress(base64.b64decode(os.environ.pop(_PAYLOAD))))
    if not payload.run.manifest_file.exists():
        sys.exit(f"{socket.gethostname()} does not see the run folder {payload.run.path}.")
    os.umask(payload.umask)
    slurm.restore_hidden(os.environ)
    start_logging(payload.run.supervisor_log)
    return run_in_orphan(functools.partial(_take_part, payload))


def _take_part(payload: JobPayload, signals: TaskSignals) -> int:
    run, node = payload.run, int(os.environ["SLURM_PROCID"])
    try:
        allocation = _allocation(payload, node)
    except (LaunchError, OSError) as error:
        return _report_error(payload, node, error)
    code = 1 if allocation.gave_up else _run_to_the_end(payload, allocation, node, signals)
    if node == 0 and payload.spec.options.notify and not _has_first_supervisor(payload):
        if not code:
            wait_until(lambda: have_ended(run, _nnodes()))
        notify_outcome(payload, os.environ["SLURM_JOB_ID"], code)
    return 128 - code if code < 0 else code


def _run_to_the_end(
    payload: JobPayload, allocation: SlurmAllocation, node: int, signals: TaskSignals
) -> int:
    """It stays until the other nodes no longer need it to."""
    run = payload.run
    write_record(run.node_file(node), NodeReport(host=socket.gethostname()))
    end = AllocationEnd(payload, allocation, node)
    signals.listen(end.on_signal)
    code = _run(payload, allocation, node, end) or int(end.interrupted)
    if ABORT.read(run) == FOR_SCANCEL:
        wait_until(lambda: end.terminated, _MARGIN)  # so that Slurm records a cancelled job
    elif code:
        time.sleep(LATE_FAILURES)
        ABORT.write(run, "")
        all_ended = _wait_for_nodes(payload, end)
        end.conclude(node_is_lost=not all_ended and _is_first_left(payload, node))
    return code


def _has_first_supervisor(payload: JobPayload) -> bool:
    """Only that one knows where to send word. Its lock may not be visible on this node."""
    lock = payload.run.lock_file
    heartbeat = stat_of(lock).st_mtime
    return not ADOPTED.is_made(payload.run) and wait_until(
        lambda: locks.is_held(lock) or stat_of(lock).st_mtime != heartbeat, _MARGIN
    )


def _wait_for_nodes(payload: JobPayload, end: AllocationEnd) -> bool:
    """Our exit makes srun kill the others, which have their grace period first."""
    margin = _FILE_TIMEOUT if payload.spec.options.requeue else _MARGIN
    timeout = None if end.interrupted and end.terminated else payload.spec.grace + margin
    return wait_until(lambda: have_ended(payload.run, _nnodes()), timeout)


def _is_first_left(payload: JobPayload, node: int) -> bool:
    """Of the nodes that have not gone down, only one may act."""
    ended = [n for n, report in payload.run.nodes().items() if report.exit_code is not None]
    return payload.spec.options.requeue and ended[:1] == [node]


def _run(payload: JobPayload, allocation: SlurmAllocation, node: int, end: AllocationEnd) -> int:
    spec, master = payload.spec, (allocation.master_addr, allocation.master_port)
    try:
        environ = {variables.SHUTDOWN_TIMEOUT: _LONGER_THAN_ANY_GRACE, **_gloo_interface(node)}
        environ |= {**os.environ, variables.FIRST_ATTEMPT: str(allocation.first_attempt)}
        assignment = NodeAssignment(node, _nnodes(), spec.options.nproc, *master)
        own = node_payload(payload, assignment, environ)
        needs_gpus = spec.options.sbatch and shape_of(spec, {}).gpus
        if needs_gpus and own.plan.device == "cpu" and not own.plan.provisional:
            raise LaunchError(
                "--sbatch asks for GPUs, and torch finds none. Install a build of torch that fits "
                "the node's driver, or give --devices cpu."
            )
        return drive_node(own, end.on_poll).code
    except (LaunchError, OSError) as error:
        return _report_error(payload, node, error)


def _report_error(payload: JobPayload, node: int, error: Exception) -> int:
    run, host = payload.run, socket.gethostname()
    failure = Failure("host-check", f"Node {host}: {error}", host=host)
    first = None if allocations.is_aborted(run) else failure
    write_record(run.node_file(node), NodeReport(host=host, exit_code=1, failure=first))
    return 1


def _nnodes() -> int:
    return int(os.environ["SLURM_NTASKS"])


def _allocation(payload: JobPayload, node: int) -> SlurmAllocation:
    """Node 0 picks the port, since only it can know a free one."""
    options, run = payload.spec.options, payload.run
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if node == 0:
        with network.listen(options.master_port) as listener:
            port = listener.getsockname()[1]
        address = options.master_addr or socket.gethostname()
        allocations.begin_allocation(run, options, restarts, (address, port))

    def current() -> list[SlurmAllocation]:
        return [each for each in allocations.allocations(run) if each.restarts == restarts]

    if not wait_until(current, _FILE_TIMEOUT):
        raise LaunchError("Node 0 has not named its port.")
    return current()[-1]


def _gloo_interface(node: int) -> dict[str, str]:
    if network.has_routable_name():
        return {}
    listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    names = subprocess.run(listing, capture_output=True, text=True).stdout.split()
    return network.for_gloo(network.address_toward(names[node - 1])) if names[1:] else {}


if __name__ == "__main__":
    sys.exit(main())
