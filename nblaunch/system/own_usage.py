"""What the calling process and thread have used so far."""

import re
import resource
import sys

from nblaunch.system.files import bytes_of


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's `ru_maxrss` also counts the parent's memory at the time of the fork.
    peak = re.search(rb"^VmHWM:\s*(\d+)", bytes_of("/proc/self/status"), re.MULTILINE)
    return 1024 * (int(peak[1]) if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def seconds_preempted() -> float:
    """How long this thread was ready to run, and had no CPU. It is 0 where Linux does not say."""
    fields = bytes_of("/proc/thread-self/schedstat", 128).split()
    return int(fields[1]) / 1e9 if fields else 0.0
