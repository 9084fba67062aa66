"""Chooses the backend for a spec. Nothing else asks where or how a job runs.

Each is imported when it is chosen, since a launcher in a cold start waits for these imports.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nblaunch.backends.driver import Driver
from nblaunch.backends.local.driver import LocalDriver
from nblaunch.backends.local.launcher import LauncherStarter
from nblaunch.backends.payload import JobPayload
from nblaunch.spec.spec import Spec

if TYPE_CHECKING:
    from nblaunch.backends.base import Backend


def backend_for(spec: Spec) -> Backend:
    from nblaunch.backends.local.backend import LocalBackend

    return _special_backend(spec) or LocalBackend()


def driver_for(payload: JobPayload, launcher: LauncherStarter | None = None) -> Driver:
    """`launcher` is for a supervisor that starts a launcher in its own way, as a warm one does."""
    backend = _special_backend(payload.spec)
    return backend.drive(payload) if backend else LocalDriver(payload, launcher)


def _special_backend(spec: Spec) -> Backend | None:
    """None for a launcher that is started on this machine."""
    options = spec.options
    if options.group and not spec.is_group:
        from nblaunch.backends.group.backend import GroupBackend

        return GroupBackend()
    cluster: Backend | None = None
    if options.hosts:
        from nblaunch.backends.ssh.backend import SshBackend

        cluster = SshBackend()
    elif options.slurm or options.sbatch or options.requeue:
        from nblaunch.backends.slurm.backend import SlurmBackend

        cluster = SlurmBackend()
    if spec.target.form in ("shell", "program"):
        from nblaunch.backends.shell.backend import ShellBackend

        return ShellBackend(cluster)
    return cluster
