"""Runs a bash launch script under real bash, and takes over its launcher calls.

trap.sh, shim.sh  keep our folder on PYTHONPATH, whatever the script does to it
catch             so each Python can see that it is a launcher, and become a call instead
call              plans the command, runs it, and stands in for it towards the script
desk, node        the supervisor's side: they hear of each call, and judge the whole
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nblaunch.supervisor.node import Node
    from nblaunch.supervisor.order import Order


def node_for(order: Order, tell: Callable[..., None]) -> Node:
    """The driver that runs this order on this machine."""
    from nblaunch.supervisor.node import Node

    if order.spec.target.form != "shell":
        return Node(order, tell)
    from nblaunch.supervisor.shell.node import ShellNode

    return ShellNode(order, tell)
