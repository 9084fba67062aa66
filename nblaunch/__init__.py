"""Start torchrun and Accelerate jobs from a notebook, and watch them live."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nblaunch.errors import JobFailed, LaunchError, OptionError
from nblaunch.spec.version import VERSION
from nblaunch.system.garbage import collector_paused

if TYPE_CHECKING:
    from nblaunch.client.accelerate import notebook_launcher
    from nblaunch.client.comparison import compare
    from nblaunch.client.job import Job
    from nblaunch.client.launching import estimate, launch, plan
    from nblaunch.client.listing import attach, jobs
    from nblaunch.client.sweeps import sweep
    from nblaunch.rank.configuration import config
    from nblaunch.rank.metrics import log
    from nblaunch.selftest.doctor import doctor
    from nblaunch.spec.estimate import Estimate
    from nblaunch.spec.plan import Plan
    from nblaunch.views.panel import panel

__version__ = VERSION

__all__ = [
    "Estimate",
    "Job",
    "JobFailed",
    "LaunchError",
    "OptionError",
    "Plan",
    "attach",
    "compare",
    "config",
    "doctor",
    "estimate",
    "jobs",
    "launch",
    "log",
    "notebook_launcher",
    "panel",
    "plan",
    "sweep",
]

# Imported on first use: a rank needs none of the widgets, and a kernel none of torch.
_MODULES = {
    "Estimate": "spec.estimate",
    "Job": "client.job",
    "Plan": "spec.plan",
    "attach": "client.listing",
    "compare": "client.comparison",
    "config": "rank.configuration",
    "doctor": "selftest.doctor",
    "estimate": "client.launching",
    "jobs": "client.listing",
    "launch": "client.launching",
    "log": "rank.metrics",
    "notebook_launcher": "client.accelerate",
    "panel": "views.panel",
    "plan": "client.launching",
    "sweep": "client.sweeps",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'nblaunch' has no attribute {name!r}")
        if not _MODULES[name].startswith(("rank", "selftest", "spec")):
            import_module("nblaunch.views.viewer").install_viewer()
        value = globals()[name] = getattr(import_module(f"nblaunch.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(ipython: Any) -> None:
    """Register the magics; `%load_ext nblaunch` calls this."""
    with collector_paused():
        magics = import_module("nblaunch.notebook.magics")
    magics.register(ipython)
