"""A real kernel, driven as a front end drives it."""

import ast
import queue
import re
import sys
import uuid
from dataclasses import dataclass, field

from jupyter_client import KernelManager

TIMEOUT = 300


@dataclass
class Outcome:
    text: str = ""  # streams and the plain form of displays
    error: str = ""  # the traceback as shown
    messages: list = field(default_factory=list)  # all that IOPub carried for this cell


class Kernel:
    def __init__(self, folder, python=sys.executable, load=True):
        self.folder, self.load = folder, load
        # Another process could take a TCP port between its choice and the kernel's start.
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/kernel-{uuid.uuid4().hex}")
        self.manager.kernel_spec.argv = [python, "-m", "ipykernel", "-f", "{connection_file}"]
        self.traffic = []  # every IOPub message that has been read

    def __enter__(self):
        self.manager.start_kernel(cwd=str(self.folder))
        self._connect()
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def restart(self, now=False):
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def send(self, code):
        return self.client.execute(code, allow_stdin=False, stop_on_error=False)

    def collect(self, request):
        outcome = Outcome()
        while True:
            message = self.client.get_iopub_msg(timeout=TIMEOUT)
            self.traffic.append(message)
            if message["parent_header"].get("msg_id") != request:
                continue
            outcome.messages.append(message)
            content = message["content"]
            if content.get("execution_state") == "idle":
                return outcome
            if message["msg_type"] == "error":
                outcome.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif not message["msg_type"].startswith(("comm", "update_display")):
                outcome.text += content.get("text") or content.get("data", {}).get("text/plain", "")

    def attempt(self, code):
        return self.collect(self.send(code))

    def run(self, code):
        outcome = self.attempt(code)
        assert not outcome.error, outcome.error
        return outcome

    def value(self, expression):
        """The value of an expression whose repr is a literal."""
        return ast.literal_eval(self.run(f"print(repr({expression}))").text)

    def drain(self):
        """Read the IOPub messages that have arrived."""
        try:
            while True:
                self.traffic.append(self.client.get_iopub_msg(timeout=0.05))
        except queue.Empty:
            return self.traffic

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)
        if self.load:
            self.run("%load_ext nblaunch\nimport nblaunch")
