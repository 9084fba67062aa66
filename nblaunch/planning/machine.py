"""The facts about this machine that a plan depends on, found without importing torch."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_ASK_TORCH = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
rocm = bool(torch.version.hip)
print(json.dumps([[c.name, c.total_memory, rocm or c.major >= 8] for c in cards]))
"""
VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    index: int  # among the visible ones
    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    total_bytes: int
    free_bytes: int | None = None
    held_bytes: int = 0  # by this very process
    bf16: bool = True
    capability: int | None = None  # CUDA's major number


@dataclass(frozen=True, kw_only=True)
class Machine:
    python: str
    gpus: tuple[Gpu, ...] = ()


def look(python: str | None, environ: Mapping[str, str]) -> Machine:
    """What a job would find under this Python and environment."""
    python = os.path.expanduser(python or sys.executable)
    python = os.path.abspath(python) if os.sep in python else python
    return Machine(python=python, gpus=visible_gpus(python, environ))


def visible_gpus(python: str, environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return ()
    listed = next((environ[name] for name in VISIBILITY if name in environ), None)
    ids = None if listed is None else [item.strip() for item in listed.split(",") if item.strip()]
    if python == sys.executable and _is_cuda_build() and (gpus := _ask_nvml(ids)) is not None:
        return gpus
    return _ask_torch(python, tuple(sorted(environ.items())), None if ids is None else tuple(ids))


@functools.cache
def _is_cuda_build() -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py").read_text()
    return bool(re.search(r"^cuda\b.*= ['\"]", version, re.MULTILINE))


def _ask_nvml(ids: list[str] | None) -> tuple[Gpu, ...] | None:
    """None where NVML cannot answer, as for MIG slices."""
    import pynvml

    gpus = []
    try:
        pynvml.nvmlInit()
        total = pynvml.nvmlDeviceGetCount()
        for index, name in enumerate(map(str, range(total)) if ids is None else ids):
            if name.lstrip("-").isdigit():
                if not 0 <= int(name) < total:
                    break  # CUDA ignores everything from the first bad number on
                card = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                card = pynvml.nvmlDeviceGetHandleByUUID(name)
            memory, held = pynvml.nvmlDeviceGetMemoryInfo(card), 0
            with contextlib.suppress(pynvml.NVMLError):
                users = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
                held = sum(user.usedGpuMemory or 0 for user in users if user.pid == os.getpid())
            capability = pynvml.nvmlDeviceGetCudaComputeCapability(card)[0]
            gpus.append(
                Gpu(
                    index=index,
                    id=name,
                    name=pynvml.nvmlDeviceGetName(card),
                    total_bytes=memory.total,
                    free_bytes=memory.free,
                    held_bytes=held,
                    bf16=capability >= 8,
                    capability=capability,
                )
            )
    except pynvml.NVMLError:
        return None
    return tuple(gpus)


@functools.cache
def _ask_torch(
    python: str, environ: tuple[tuple[str, str], ...], ids: tuple[str, ...] | None
) -> tuple[Gpu, ...]:
    """Slow, but right for ROCm and for another Python's torch."""
    try:
        answer = subprocess.run([python, "-c", _ASK_TORCH], env=dict(environ), capture_output=True)
        cards = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError):
        return ()  # no such Python, or no torch in it: the plan's checks report those
    return tuple(
        Gpu(index=i, id=ids[i] if ids else str(i), name=name, total_bytes=total, bf16=bf16)
        for i, (name, total, bf16) in enumerate(cards)
    )
