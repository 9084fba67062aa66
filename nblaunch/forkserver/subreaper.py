"""The parent of the warm launcher of a script's launcher call.

That launcher cannot descend from the job's supervisor, whose Python may be another one. So this
process adopts its orphans, and the supervisor counts all its children as processes of the job.
"""

import contextlib
import os
import signal
import threading

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import NewProcess
from nblaunch.forkserver.launcher import WarmLauncher
from nblaunch.system.channel import Channel
from nblaunch.system.process_tree import adopting
from nblaunch.system.processes import ProcessId


def serve(call: Channel, payload: JobPayload, launcher: WarmLauncher) -> None:
    """Sends the call its launcher's id, and then its exit code. Returns when no child is left."""
    start = call.receive(NewProcess)
    if not (streams := call.receive_descriptors(3)):
        return
    with adopting():
        process = ProcessId.of(launcher.start(payload, start, streams))
        for descriptor in streams:
            os.close(descriptor)
        threading.Thread(target=_end_with_call, args=(call, process), daemon=True).start()
        _tell(call, process)
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == process.pid:
                    _tell(call, os.waitstatus_to_exitcode(status))


def _end_with_call(call: Channel, launcher: ProcessId) -> None:
    call.is_readable(None)
    launcher.send(signal.SIGTERM)


def _tell(call: Channel, message: object) -> None:
    with contextlib.suppress(ConnectionError):
        call.send(message)
