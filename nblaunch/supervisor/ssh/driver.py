"""Leads a job over ssh: checks the hosts, sends it out, follows it, and ends it everywhere."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from nblaunch.engines import ssh
from nblaunch.errors import Failure, LaunchError
from nblaunch.planning.cluster import Seat, shape_of
from nblaunch.spec.variables import HOST_PATIENCE, seconds
from nblaunch.supervisor.background import Background
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.ssh import checks, luggage
from nblaunch.supervisor.ssh.host import Host, Unfit

_PATIENCE_AT_THE_END = 15.0
_KEEPERS_MARGIN = 5.0  # a host holds out longer than we do, so that it never gives up first
_LAST_WORDS = 1.0  # for the other nodes to report a failure that may have come first
_ATTEMPTS = 3
_TICK = 0.1


class Stopped(Exception):
    """Stop came before any rank had started."""


class Dropped(Unfit):
    """A connection broke before any rank had started."""


class SshDriver(Background):
    def drive(self) -> Ending:
        order = self.order
        self._shape = shape_of(order.spec, order.environ)
        self._patience = seconds({**order.environ, **order.spec.options.env}, HOST_PATIENCE)
        attempts = _ATTEMPTS
        while True:
            attempts -= 1
            self._hosts = [Host(name, n, order) for n, name in enumerate(self._shape.hosts)]
            try:
                self._prepare()
                self._claim()
                return self._follow()
            except Stopped:
                return Ending(-signal.SIGTERM)
            except Unfit as unfit:
                if not (attempts and isinstance(unfit, Dropped)):
                    return Ending(1, unfit.failure)
            except ConnectionError as error:
                if not attempts:
                    raise LaunchError(f"A connection keeps breaking: {error}") from None
            finally:
                with ThreadPoolExecutor(len(self._hosts)) as pool:
                    pool.map(Host.close, self._hosts)

    def _on_each(self, step: Callable[[Host], object]) -> None:
        hosts = self._hosts
        with ThreadPoolExecutor(len(hosts)) as pool:
            steps = [pool.submit(step, host) for host in hosts]
            while wait(steps, _TICK).not_done:
                for host, work in zip(hosts, steps, strict=True):
                    if self.stopping.is_set() and not work.done():
                        host.interrupt()
        if self.stopping.is_set():
            raise Stopped
        for host, work in zip(hosts, steps, strict=True):
            try:
                work.result()
            except LaunchError as error:
                raise Unfit(host.name, str(error)) from None
            except ConnectionError as error:
                raise Dropped(host.name, f"The connection keeps breaking: {error}") from None

    def _prepare(self) -> None:
        order, hosts = self.order, self._hosts
        self.tell(state="starting", detail=f"Checking {', '.join(self._shape.hosts)}.")
        library, bags = luggage.library(), luggage.pack(order)
        self._on_each(lambda host: host.log_in(library))
        checks.check_software(hosts, order.spec)
        route = checks.find_route(hosts, order.spec)
        self.remarks = list(checks.remarks(hosts, order.spec, bags.too_large))
        code = [file for file in (order.run.code, *order.run.code.rglob("*")) if file.is_file()]
        files = {str(file.relative_to(order.path)): file for file in code}
        files |= {f"luggage{file}": file for file in bags.files}
        sealed = replace(order, environ=ssh.travelling(order.environ)).dumps()

        def equip(host: Host) -> None:
            host.send(files)
            seat = Seat(
                node=host.node,
                nnodes=len(hosts),
                nproc=self._shape.nproc,
                master_addr=route.master_addr,
                master_port=route.master_port,
            )
            host.call("prepare", sealed, seat=seat, address=route.addresses[host.node])

        self.tell(detail="Sending the job.")
        self._on_each(equip)
        checks.check_ranks(hosts)

    def _claim(self) -> None:
        """In the order of their names, so that two jobs never each hold what the other awaits."""
        for host in sorted(self._hosts, key=lambda host: host.name):
            while reason := host.call("claim"):
                self.tell(state="queued", detail=f"{host.name}: {reason}")
                for other in self._hosts:
                    other.call("ranks")  # or it would take us for gone
                if self.stopping.wait(1.0):
                    raise Stopped

    def _follow(self) -> Ending:
        hosts, ending, remarks = self._hosts, threading.Event(), self.remarks
        cold = self.order.cold_because
        self.tell(state="starting", detail="", started=time.time(), start="cold", cold_because=cold)
        failed_at = stopped_at = math.inf
        with ThreadPoolExecutor(len(hosts)) as pool:
            patience = self._patience + _KEEPERS_MARGIN
            following = [pool.submit(host.follow, patience, ending) for host in hosts]
            while wait(following, _TICK).not_done:
                now = time.monotonic()
                if any(self._has_failed(host) for host in hosts):
                    failed_at = min(failed_at, now)
                if self.stopping.is_set() or now > failed_at + _LAST_WORDS:
                    stopped_at = min(stopped_at, now)
                    ending.set()
                self._give_up_on_the_silent(hurry=now > stopped_at + _PATIENCE_AT_THE_END)
                away = (host for host in hosts if host.trouble and not host.given_up)
                self.remarks = [
                    *remarks,
                    *(f"{h.name} is out of reach. Trying again." for h in away),
                ]
        self.remarks = [*remarks, *filter(None, map(self._farewell, hosts))]
        return self._ending(min(failed_at, stopped_at))

    def _give_up_on_the_silent(self, hurry: bool) -> None:
        for host in self._hosts:
            silence = time.monotonic() - host.heard
            late = silence > self._patience or (hurry and silence > _PATIENCE_AT_THE_END)
            if late and (host.trouble or not host.ended) and not host.given_up:
                host.trouble = host.trouble or f"no answer for {silence:.0f} s"
                host.interrupt()

    def _has_failed(self, host: Host) -> bool:
        return host.exit_code() != 0 if host.ended else host.given_up

    def _farewell(self, host: Host) -> str:
        if host.given_up and not host.ended:
            return f"{host.name} was out of reach at the end. If it runs, it ends its own ranks."
        return host.kept and f"What the job wrote on {host.name} is in {host.kept} there."

    def _ending(self, first_trouble: float) -> Ending:
        for host in self._hosts:
            vanished = host.ended and host.exit_code() is None
            if vanished or (not host.ended and host.heard < first_trouble):
                reason = "the job's processes there were killed" if vanished else host.trouble
                failure = Failure(
                    kind="host-lost",
                    host=host.name,
                    message=f"Host {host.name} was lost: {reason.rstrip('.')}.",
                    advice=f"If the network was at fault, raise {HOST_PATIENCE}, which is "
                    f"{self._patience:g} s. --resume goes on from the last checkpoint.",
                )
                return Ending(1, failure)
        reports = self.run.nodes().values()
        code = next((report.exit_code for report in reports if report.exit_code), 0)
        return Ending(code, next((report.failure for report in reports if report.failure), None))
