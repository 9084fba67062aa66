"""Gives a rank the numbers of threads that its libraries would have read from OMP_NUM_THREADS."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from nblaunch.system.files import bytes_of


class ThreadPools:
    """OpenBLAS waits with one thread, which is what most ranks get.

    When a fork changes that number, OpenBLAS starts a thread for each core, and they spin a while.
    """

    def __init__(self) -> None:
        self._pools: list[Any] = []
        self._own_numbers: dict[str, int] = {}  # of each OpenBLAS, as it has loaded
        self._cores = 0

    def find(self) -> None:
        """In the forkserver, after each import."""
        self._pools = import_module("threadpoolctl").ThreadpoolController().lib_controllers
        for pool in self._pools:
            if pool.internal_api == "openblas" and pool.filepath not in self._own_numbers:
                self._own_numbers[pool.filepath] = pool.num_threads
                pool.set_num_threads(1)
        siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
        self._cores = len(set(map(bytes_of, siblings)))  # a script's own Python may lack psutil

    def adopt(self, env: Mapping[str, str]) -> None:
        """In a rank. A library's own variable wins, and the forkserver has read that already."""
        torch, threads = sys.modules["torch"], int(env.get("OMP_NUM_THREADS", 0))
        for_torch = threads
        if threads and torch.backends.mkl.is_available():  # which takes no more than the cores
            for_torch = min(int(env.get("MKL_NUM_THREADS") or threads), self._cores or threads)
        for pool in self._pools:
            wanted = for_torch
            if own := self._own_numbers.get(pool.filepath):
                wanted = own if "OPENBLAS_NUM_THREADS" in env else min(threads or own, own)
            if wanted and wanted != pool.num_threads:
                pool.set_num_threads(wanted)
        if for_torch:
            torch.set_num_threads(for_torch)
