"""What the calling process and thread have used so far."""

import functools
import os
import re
import resource
import sys
import threading

from nblaunch.system.files import bytes_of


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's `ru_maxrss` also counts the parent's memory at the time of the fork.
    peak = re.search(rb"^VmHWM:\s*(\d+)", bytes_of("/proc/self/status"), re.MULTILINE)
    return 1024 * (int(peak[1]) if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def seconds_preempted() -> float:
    """How long this thread was ready to run, and had no CPU. It is 0 where Linux does not say."""
    file = _open_schedstat(threading.get_native_id())
    return 0.0 if file is None else int(os.pread(file, 128, 0).split()[1]) / 1e9


@functools.cache  # opening it takes ten times as long as reading it
def _open_schedstat(thread: int) -> int | None:
    try:
        return os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY)
    except OSError:
        return None
