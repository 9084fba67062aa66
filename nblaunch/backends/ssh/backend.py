"""Drives a job over ssh: checks the hosts, sends it out, follows it, and ends it everywhere."""

import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TypeVar

from nblaunch.backends.cluster import LATE_FAILURES, ClusterBackend, ThreadedDriver
from nblaunch.backends.driver import TICK, Driver, ExitStatus
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.ssh import bundle, checks, protocol
from nblaunch.backends.ssh.host import Host, HostError
from nblaunch.errors import Failure, LaunchError
from nblaunch.launchers import ssh
from nblaunch.planning.cluster import NodeAssignment, shape_of
from nblaunch.spec.variables import HOST_TIMEOUT, seconds
from nblaunch.system.log import logger

T = TypeVar("T")

_TIMEOUT_WHEN_STOPPING = 15.0
_AGENT_MARGIN = 5.0  # an agent waits longer than we do, so that it never gives up first
_CONNECTION_TRIES = 3


class SshBackend(ClusterBackend):
    def drive(self, payload: JobPayload) -> Driver:
        return SshDriver(payload)


class _StoppedEarly(Exception):
    """Stop came before any rank had started."""


class _ConnectionDropped(HostError):
    """A connection broke before any rank had started."""


class SshDriver(ThreadedDriver):
    def run_job(self) -> ExitStatus:
        payload, tries = self.payload, _CONNECTION_TRIES
        self._shape = shape_of(payload.spec, payload.environ)
        self._timeout = seconds(payload.job_environ, HOST_TIMEOUT)
        while True:
            tries -= 1
            self._hosts = [Host(name, n, payload) for n, name in enumerate(self._shape.hosts)]
            try:
                self._prepare()
                self._acquire_devices()
                return self._follow()
            except _StoppedEarly:
                return ExitStatus(-signal.SIGTERM)
            except HostError as error:
                if not (tries and isinstance(error, _ConnectionDropped)):
                    return ExitStatus(1, error.failure)
            except ConnectionError as error:
                if not tries:
                    raise LaunchError(f"A connection keeps breaking: {error}") from None
            finally:
                with ThreadPoolExecutor(len(self._hosts)) as pool:
                    pool.map(Host.close, self._hosts)
            logger.warning("A connection broke before the ranks had started. Trying again.")

    def _on_each(self, step: Callable[[Host], T]) -> list[T]:
        hosts, results = self._hosts, []
        with ThreadPoolExecutor(len(hosts)) as pool:
            futures = {host: pool.submit(step, host) for host in hosts}
            while wait(futures.values(), TICK).not_done:
                for host, future in futures.items():
                    if self.stopping.is_set() and not future.done():
                        host.give_up()
        if self.stopping.is_set():
            raise _StoppedEarly
        for host, future in futures.items():
            try:
                results.append(future.result())
            except LaunchError as error:
                raise HostError(host.name, str(error)) from None
            except ConnectionError as error:
                message = f"The connection keeps breaking: {error}"
                raise _ConnectionDropped(host.name, message) from None
        return results

    def _prepare(self) -> None:
        payload, hosts = self.payload, self._hosts
        self.report(state="starting", detail=f"Checking {', '.join(self._shape.hosts)}.")
        library, own = bundle.library(), bundle.pack(payload)
        self._on_each(lambda host: host.log_in(library))
        checks.check_software(hosts, payload)
        route = checks.find_route(hosts, payload.spec)
        self.report(notes=tuple(checks.differences(hosts, payload.spec, own.too_large)))
        code = filter(lambda file: file.is_file(), self.run.code.rglob("*"))
        files = {str(file.relative_to(payload.path)): file for file in code}
        files |= {f"bundle{file}": file for file in own.files}
        files |= {file.name: file for file in (self.run.sources, self.run.provenance_file)}
        forwarded = replace(payload, environ=ssh.forwarded_variables(payload.environ))

        def send_job(host: Host) -> tuple[int | None, str]:
            host.upload(files)
            assignment = NodeAssignment(host.node, len(hosts), self._shape.nproc, *route.master)
            return host.call(protocol.PlanNode(forwarded, assignment, route.addresses[host.node]))

        self.report(detail="Sending the job.")
        checks.check_ranks(hosts, self._on_each(send_job))

    def _acquire_devices(self) -> None:
        """In the order of the hosts' names, so that two jobs never wait for each other."""
        for host in sorted(self._hosts, key=lambda host: host.name):
            while reason := host.call(protocol.AcquireDevices()):
                self.report(state="queued", detail=f"{host.name}: {reason}")
                for other in self._hosts:
                    other.call(protocol.FindMissing([]))  # any call keeps its session alive
                if self.stopping.wait(1.0):
                    raise _StoppedEarly

    def _follow(self) -> ExitStatus:
        hosts, stopping, notes = self._hosts, threading.Event(), self._progress.notes
        self.report_start(self.payload.cold_because)
        failed_at = stopped_at = math.inf
        with ThreadPoolExecutor(len(hosts)) as pool:
            timeout = self._timeout + _AGENT_MARGIN
            following = [pool.submit(host.follow, timeout, stopping) for host in hosts]
            while wait(following, TICK).not_done:
                now = time.monotonic()
                if any(host.exit_code() != 0 if host.ended else host.given_up for host in hosts):
                    failed_at = min(failed_at, now)
                if self.stopping.is_set() or now > failed_at + LATE_FAILURES:
                    stopped_at = min(stopped_at, now)
                    stopping.set()
                self._give_up_on_silent_hosts(hurry=now > stopped_at + _TIMEOUT_WHEN_STOPPING)
                away = (host.name for host in hosts if host.error and not host.given_up)
                self.report(notes=(*notes, *(f"{h} is out of reach. Trying again." for h in away)))
        self.report(notes=(*notes, *filter(None, map(_closing_note, hosts))))
        return self._exit_status(min(failed_at, stopped_at))

    def _give_up_on_silent_hosts(self, hurry: bool) -> None:
        for host in self._hosts:
            silence = time.monotonic() - host.last_reply
            late = silence > self._timeout or (hurry and silence > _TIMEOUT_WHEN_STOPPING)
            if late and (host.error or not host.ended) and not host.given_up:
                host.error = host.error or f"no answer for {silence:.0f} s"
                host.give_up()

    def _exit_status(self, first_failure_at: float) -> ExitStatus:
        for host in self._hosts:
            killed = host.ended and host.exit_code() is None
            if killed or (not host.ended and host.last_reply < first_failure_at):
                reason = "the job's processes there were killed" if killed else host.error
                failure = Failure(
                    kind="host-lost",
                    host=host.name,
                    message=f"Host {host.name} was lost: {reason.rstrip('.')}.",
                    advice=f"If the network was at fault, raise {HOST_TIMEOUT}, which is "
                    f"{self._timeout:g} s. --resume goes on from the last checkpoint.",
                )
                return ExitStatus(1, failure)
        return self.nodes_exit_status()


def _closing_note(host: Host) -> str:
    if host.given_up and not host.ended:
        return f"{host.name} was out of reach at the end. If it runs, it ends its own ranks."
    folder = host.output_folder
    return folder and f"What the job wrote on {host.name} is in {folder} there."
