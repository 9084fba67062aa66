"""Chooses the backend for a spec. Nothing else asks where or how a job runs."""

from nblaunch.backends.base import Backend
from nblaunch.backends.group.backend import GroupBackend
from nblaunch.backends.local.backend import LocalBackend
from nblaunch.backends.shell.backend import backend_for_target
from nblaunch.spec.spec import Spec


def backend_for(spec: Spec, local: LocalBackend | None = None) -> Backend:
    """`local` is for a supervisor that starts a launcher in its own way, as a warm one does."""
    options = spec.options
    if options.group and not spec.is_group:
        return GroupBackend()
    if options.hosts:
        from nblaunch.backends.ssh.backend import SshBackend

        return backend_for_target(spec, SshBackend())
    if options.slurm or options.sbatch or options.requeue:
        from nblaunch.backends.slurm.backend import SlurmBackend

        return backend_for_target(spec, SlurmBackend())
    return backend_for_target(spec, local or LocalBackend())
