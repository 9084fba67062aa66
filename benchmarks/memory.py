"""How near an estimate is to the allocator's real peak, and what an estimate costs."""

from __future__ import annotations

import json
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import nblaunch
from benchmarks.rows import bound, in_turn, near, ratio
from tests.estimation.models import conv_net, llama

LLAMA = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 8, "vocab_size": 8000}
CASES = {
    "Llama, DDP": (llama, (LLAMA, (2, 256)), {}, 0.05),
    "Llama, FSDP": (llama, (LLAMA, (2, 256)), {"strategy": "fsdp"}, 0.05),
    "Llama, tp 2": (llama, (LLAMA, (2, 256)), {"tp": 2}, 0.05),
    "convolutional net, DDP": (conv_net, (64,), {}, 0.25),
}
LAYOUTS = {"DDP": {}, "FSDP": {"strategy": "fsdp"}, "tp 8": {"tp": 8}}

# In a process of its own, whose only large child is then the estimate's.
ESTIMATE_7B = """
import json, resource, sys
import nblaunch
from tests.estimation.models import llama

options = {"nproc": 8, "precision": "bf16", "device_memory": "80GB", **json.loads(sys.argv[1])}
nblaunch.estimate(llama, (False, {}, (1, 4096)), **options)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def accuracy(folder: Path, repeats: int) -> Iterator[str]:
    """Neither figure depends on timing, so each is taken once."""
    for name, (program, args, options, tolerance) in CASES.items():
        options = {"nproc": 2, "devices": "cpu", **options}
        estimated = nblaunch.estimate(program, (False, *args), **options).peak_bytes
        real = min(nblaunch.launch(program, (True, *args), **options).results())
        yield near(f"Estimate: {name}", estimated, "the allocator's peak", real, "MB", tolerance)


def large_model(folder: Path, repeats: int) -> Iterator[str]:
    for name, options in LAYOUTS.items():
        sizes: list[float] = []

        def estimate(options: dict = options, sizes: list[float] = sizes) -> float:
            seconds, output = _cpu_seconds(ESTIMATE_7B, json.dumps(options))
            sizes.append(int(output) * _RSS_UNIT)
            return seconds

        times = in_turn(
            {"ours": estimate, "import": lambda: _cpu_seconds("import torch")[0]}, repeats
        )
        what = f"Estimate of a 7B Llama on 8 ranks, {name}"
        yield ratio(f"{what}: CPU time", times["ours"], "`import torch`", times["import"], "s", 20)
        yield bound(f"{what}: RAM", sizes, "MB", 2000)


def _cpu_seconds(code: str, *args: str) -> tuple[float, str]:
    """Of a Python and its children, and what it prints."""
    root = Path(__file__).parent.parent
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.check_output([sys.executable, "-c", code, *args], cwd=root, text=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, output
