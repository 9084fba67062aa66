"""Asking every node for its ranks' stacks, through the run folder."""

from __future__ import annotations

import time

from nblaunch.store.folder import RunFolder


def request(run: RunFolder) -> str:
    """Requests sort by time, so the answer to a later one serves an earlier one too."""
    token = f"{time.time_ns():020d}"
    run.ask("stacks", token)
    return token


def answer(run: RunFolder, token: str) -> dict[int, str] | None:
    """Each rank's stack, once every node that still runs has answered."""
    nodes = [node for node in run.nodes().values() if node.exit_code is None]
    if not nodes or any(node.stacks_request < token for node in nodes):
        return None
    return dict(sorted(item for node in nodes for item in node.stacks.items()))
