"""In the launching process: has the forkservers prepare, and offers them a job."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm import offers, pool
from nblaunch.backends.warm.offers import Answer, Offer


def start_forkserver(environ: Mapping[str, str], libraries: Iterable[str] = ()) -> None:
    """Starts one unless one runs, and has it import these libraries. Does not wait."""
    if not pool.why_no_forkserver(environ) and not prepare(environ, libraries):
        with contextlib.suppress(OSError):  # a launch then starts cold, and says why
            pool.start(pool.folder(environ), sys.executable, environment.for_forkserver(environ))
            prepare(environ, libraries)


def prepare(environ: Mapping[str, str], libraries: Iterable[str] = ()) -> bool:
    """Tells the forkservers that a job may follow. Returns False if none runs."""
    offer, told = Offer(environ=dict(environ), libraries=tuple(libraries)), False
    with contextlib.suppress(OSError):
        for channel in filter(None, map(pool.connect, _sockets(environ))):
            with channel:
                channel.timeout, told = 0, True
                channel.send(offer)
    return told


def starts_ranks(payload: JobPayload) -> bool:
    """A group's ranks run already, and those of a script are started by its launcher calls."""
    return not (payload.group_folder or payload.plan.provisional)


def why_never_warm(payload: JobPayload) -> str:
    """Empty if the job's options and command allow a warm start."""
    if payload.plan.provisional:  # each of its launcher calls asks for itself
        return pool.why_no_forkserver(payload.environ)
    reason = offers.why_never_warm(payload.plan, payload.spec.options, sys.executable)
    return reason or pool.why_no_forkserver(payload.environ)


def offer(
    payload: JobPayload, lock: int, timeout: float, give_up: Callable[[], bool] = lambda: False
) -> Answer:
    """The lock is sent only once a fork has accepted the job, so just one process gets it."""
    message = Offer(payload=payload, wanted="job" if starts_ranks(payload) else "supervisor")
    try:
        answer, fork = offers.offer_to(_sockets(payload.environ), message, timeout, give_up)
        if answer.needs_another and starts_ranks(payload):
            env = environment.for_forkserver(payload.environ, payload.plan)
            new = pool.start(pool.folder(payload.environ), sys.executable, env)
            if not answer.cold_because:
                answer, fork = offers.offer_to([new], message, timeout, give_up)
        if fork:
            with fork:
                fork.send_descriptors([lock])
        return answer
    except OSError as error:
        return Answer(cold_because=f"the forkserver could not be reached: {error}")


def _sockets(environ: Mapping[str, str]) -> list[Path]:
    return pool.sockets(pool.folder(environ), sys.executable)
