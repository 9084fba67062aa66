"""Does beforehand those parts of a launch that are the same for each job, and have no effect.

In the forkserver that fills caches. In a spare it also copies the pages that a launch writes to.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable

from nblaunch.backends.local.ranks import oom_kills
from nblaunch.compat import torchrun
from nblaunch.shipping.contents import CodeManifest
from nblaunch.spec.codec import decoder
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.secrets import secrets_in
from nblaunch.store.events import Event
from nblaunch.store.provenance import Provenance
from nblaunch.store.records import Manifest, NodeReport, Status
from nblaunch.store.timing import RankTiming
from nblaunch.system.packages import installed_packages

_RECORDS = (CodeManifest, Manifest, NodeReport, Provenance, RankConfig, RankTiming, Status)


def in_forkserver(messages: Iterable[type]) -> None:
    for kind in (*_RECORDS, *Event.__subclasses__(), *messages):
        decoder(kind)
    secrets_in(os.environ)
    installed_packages(sys.path[1:])


def in_supervisor() -> None:
    oom_kills()
    secrets_in(os.environ)


def in_launcher() -> None:
    with contextlib.suppress(Exception):  # the launch would meet it again, and report it
        torchrun.rehearse()


def in_rank() -> None:
    importlib.invalidate_caches()
    secrets_in(os.environ)
