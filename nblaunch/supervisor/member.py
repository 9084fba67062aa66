"""One node of a job whose supervisor is on another machine: it plans for itself, and runs."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from nblaunch.errors import LaunchError
from nblaunch.planning import machine
from nblaunch.planning.cluster import Seat, for_node
from nblaunch.planning.planner import make_plan
from nblaunch.planning.shell import script_plan
from nblaunch.spec.masking import masked_plan, secrets_of
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker, secrets_in
from nblaunch.spec.spec import Spec
from nblaunch.store.files import write_record
from nblaunch.store.folder import RunFolder
from nblaunch.supervisor.board import Board
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.shell import node_for

_TICK = 0.1


def seated(order: Order, seat: Seat, environ: Mapping[str, str]) -> Order:
    """The order for this node, with a plan made from its own facts."""
    spec, run = for_node(order.spec, seat), order.run
    if spec.options.resume and not spec.options.output_dir:
        spec = spec.updated(output_dir=order.plan.output_dir)
    plan = _plan(spec, run, environ)
    mask = Masker({*secrets_of(spec).values(), *secrets_in(environ).values()})
    if plan.errors and not spec.options.no_check:
        raise LaunchError(mask("\n".join(problem.message for problem in plan.errors)))
    if spec.target.form != "shell":  # a script's plans come with its launcher calls
        write_record(run.launch_file(0, seat.node), masked_plan(plan, mask))
    return replace(
        order, spec=spec, plan=plan, environ=dict(environ), node=seat.node, takes_cores=False
    )


def _plan(spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    if spec.target.form == "shell":
        return script_plan(spec, environ)
    facts = machine.look(spec.options.python, {**environ, **spec.options.env})
    return make_plan(spec, facts, run, environ)


def run_node(order: Order, must_stop: Callable[[], bool]) -> Ending:
    """Own this node's ranks until the last is gone."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    board = Board(order.run, order.node)
    node = node_for(order, board.update)
    while True:
        ending = node.poll()
        board.update(notes=tuple(node.notes))
        if ending:
            return ending
        time.sleep(_TICK)
        if signals or must_stop():
            node.stop()
