"""A timer that resumes this process if it has been suspended, as by SIGSTOP."""

import ctypes
import signal
import struct
import sys
import time

_TIMEOUT = 2  # seconds
_SIGEV_SIGNAL = 0
_SIGEVENT_BYTES = 64


class WakeUpTimer:
    """The kernel sends SIGCONT when `renew` has not been called for two seconds. Linux only.

    A running process ignores that signal, and a fork does not inherit the timer.
    """

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._library: ctypes.CDLL | None = None
        if sys.platform == "linux":
            library = ctypes.CDLL("librt.so.1")
            event = struct.pack("Pii", 0, signal.SIGCONT, _SIGEV_SIGNAL)
            event = event.ljust(_SIGEVENT_BYTES, b"\0")
            if not library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
                self._library = library
        self.renew()

    def renew(self) -> None:
        if self._library:
            # It also repeats, in case that the process is suspended again before it gets here.
            times = struct.pack("4l", _TIMEOUT, 0, _TIMEOUT, 0)
            self._library.timer_settime(self._timer, 0, times, None)
