"""Runs a notebook through a real kernel of this Python, and prints its output as it comes."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError


class PrintingClient(NotebookClient):
    shown: Sequence[str] = ()  # a live view sends its whole text each time

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        content = msg["content"]
        if msg["msg_type"] == "stream":
            print(content["text"], end="", flush=True)
        elif not msg["msg_type"].startswith("comm"):
            lines = content.get("data", {}).get("text/plain", "").splitlines()
            for line in lines:
                if line not in self.shown:
                    print(line, flush=True)
            self.shown = lines or self.shown
        return super().process_message(msg, cell, cell_index)


def run(path: Path, sockets: str) -> None:
    kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
    kernel.kernel_spec.argv = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    client = PrintingClient(
        nbformat.read(path, as_version=4),
        km=kernel,
        timeout=1800,
        resources={"metadata": {"path": str(path.parent)}},
    )
    client.execute(cleanup_kc=True)


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as folder:
            run(Path(sys.argv[1]), folder)
    except CellExecutionError as error:
        sys.exit(str(error))
