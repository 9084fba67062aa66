"""`--debug-rank`: holds a rank until a debugger attaches."""

from __future__ import annotations

import os
import socket

from nblaunch.errors import LaunchError
from nblaunch.rank.events import own_rank, report


def wait_for_debugger() -> None:
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # a warning about frozen modules
    try:
        import debugpy
    except ImportError:
        raise LaunchError(
            "--debug-rank needs debugpy in the job's Python. Run: pip install 'nblaunch[debug]'"
        ) from None
    debugpy.configure(subProcess=False)  # each DataLoader worker would wait for a client too
    host, port = debugpy.listen(("127.0.0.1", 0))
    text = (
        f"Rank {own_rank()} waits for a debugger on {host}:{port} of {socket.gethostname()}. "
        f'In VS Code, attach with {{"type": "debugpy", "request": "attach", '
        f'"connect": {{"host": "{host}", "port": {port}}}}}.'
    )
    print(text, flush=True)
    report("note", text=text)
    debugpy.wait_for_client()
