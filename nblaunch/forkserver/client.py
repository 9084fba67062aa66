"""In the launching process: has the forkservers prepare, and offers them a job."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm import offers, pool
from nblaunch.backends.warm.offers import Answer, Offer

_RECENTLY = 1.0  # seconds

_announced = ContextVar("announced", default=-math.inf)  # when the current launch was announced


def start_forkserver(environ: Mapping[str, str], libraries: Iterable[str] = ()) -> None:
    """Starts one unless one runs, and has it import these libraries. Does not wait."""
    offer = Offer(environ=dict(environ), libraries=tuple(libraries))
    if not pool.why_no_forkserver(environ) and not _tell_all(environ, offer):
        with contextlib.suppress(OSError):  # a launch then starts cold, and says why
            pool.start(pool.folder(environ), sys.executable, environment.for_forkserver(environ))
            _tell_all(environ, offer)


@contextlib.contextmanager
def announcing(environ: Mapping[str, str]) -> Iterator[None]:
    """Around a launch. The forkserver checks that it is up to date while the plan is made."""
    token = _announced.set((offer := Offer()).began)
    try:
        if not pool.why_no_forkserver(environ):
            _tell_all(environ, offer, most=1)
        yield
    finally:
        _announced.reset(token)


def starts_ranks(payload: JobPayload) -> bool:
    """A group's ranks run already, and those of a script are started by its launcher calls."""
    return not (payload.group_folder or payload.plan.provisional)


def why_never_warm(payload: JobPayload) -> str:
    """Empty if the job's options and command allow a warm start."""
    if payload.plan.provisional:  # each of its launcher calls asks for itself
        return pool.why_no_forkserver(payload.environ)
    return offers.why_never_warm(payload, sys.executable)


def offer(
    payload: JobPayload, lock: int, timeout: float, give_up: Callable[[], bool] = lambda: False
) -> Answer:
    """The lock is sent only once a fork has accepted the job, so just one process gets it."""
    now = time.monotonic()
    message = Offer(
        payload=payload,
        wanted="job" if starts_ranks(payload) else "supervisor",
        began=_announced.get() if now - _announced.get() < _RECENTLY else now,
    )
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


def _tell_all(environ: Mapping[str, str], offer: Offer, most: int | None = None) -> bool:
    """Returns False if no forkserver runs."""
    told = False
    with contextlib.suppress(OSError):
        for channel in filter(None, map(pool.connect, _sockets(environ)[:most])):
            with channel:
                channel.timeout, told = 0, True
                channel.send(offer)
    return told


def _sockets(environ: Mapping[str, str]) -> list[Path]:
    return pool.sockets(pool.folder(environ), sys.executable)
