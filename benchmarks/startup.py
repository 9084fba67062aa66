"""How long it takes to get going: to a first step, to load the extension, to send a tensor."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from textwrap import indent

import psutil

from benchmarks.rows import bound, in_turn, ratio
from tests.kernels import Kernel
from tests.support import until

BIN = Path(sys.executable).parent
TORCHRUN = "!{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2"
LAUNCH = "%%launch -n 2 --devices cpu --wait --as job"

DDP_STEP = """
import time
import torch, torch.distributed as dist

if not dist.is_initialized():
    dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(8, 64)).sum().backward()
optimizer.step()
with open(f"reached-{dist.get_rank()}", "w") as file:
    file.write(str(time.time()))
dist.barrier()
"""

TRAINER_STEP = """
import time
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        with open(f"reached-{args.process_index}", "w") as file:
            file.write(str(time.time()))

model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64, n_positions=16))
data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(64, (32, 16))]
args = TrainingArguments("out", max_steps=1, use_cpu=True, save_strategy="no", report_to=[])
Trainer(model, args, train_dataset=data, callbacks=[Clock()]).train();
"""

# Rank 1 dies after a step, and both go on in the second attempt.
CRASH = """
import os, time
import torch, torch.distributed as dist

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank = int(os.environ["RANK"])
store = dist.FileStore(f"store-{os.getppid()}-{attempt}", 2)  # torchrun's has the dead ranks' keys
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(8, 64)).sum().backward()
optimizer.step()
with open(f"reached-{rank}", "w") as file:
    file.write(str(time.time()))
dist.barrier()
if attempt == 0:
    time.sleep(1 if rank else 60)
    with open("crashed", "w") as file:
        file.write(str(time.time()))
    raise RuntimeError("a crash")
"""

TOUCH = """
import os, time, psutil
before = psutil.Process().memory_full_info().pss
# load
assert big.sum() == big.numel()
with open(f"reached-{os.environ['RANK']}", "w") as file:
    file.write(str(time.time()))
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
memory = psutil.Process().memory_full_info().pss - before
torch.distributed.barrier()
memory
"""


def until_reached(kernel: Kernel, cell: str) -> Callable[[], float]:
    """The time from sending the cell until the slower of two ranks has noted the time."""

    def measure() -> float:
        notes = [kernel.folder / f"reached-{rank}" for rank in (0, 1)]
        for note in notes:
            note.unlink(missing_ok=True)
        time.sleep(1)  # the processes of the run before this one are ending
        sent = time.time()
        kernel.run(cell)
        return max(float(note.read_text()) for note in notes) - sent

    return measure


def first_step(folder: Path, repeats: int) -> Iterator[str]:
    (folder / "step.py").write_text(DDP_STEP)
    with (
        Kernel(folder) as ours,
        Kernel(folder, load=False) as peers,
        Kernel(folder, load=False) as primed,
    ):
        for kernel in (peers, primed):
            kernel.run("import sys, torch, torchrunx\nfrom accelerate import notebook_launcher")
            kernel.run(f"def step():{indent(DDP_STEP, '    ')}")
        primed.run("import torch._dynamo")  # which each fork's first optimizer otherwise imports
        fork = "notebook_launcher(step, num_processes=2)"
        runx = "torchrunx.Launcher(['localhost'], workers_per_host=2, backend='gloo').run(step)"
        times = in_turn(
            {
                "warm": until_reached(ours, f"{LAUNCH}{DDP_STEP}"),
                "fork": until_reached(peers, fork),
                "primed": until_reached(primed, fork),
                "cold": until_reached(ours, f"{LAUNCH} --cold{DDP_STEP}"),
                "torchrun": until_reached(peers, f"{TORCHRUN} step.py"),
                "torchrunx": until_reached(peers, runx),
            },
            repeats,
        )
    what = "Cell sent to first DDP step"
    yield ratio(f"{what}, warm", times["warm"], "`!torchrun`", times["torchrun"], "s", 0.05)
    yield ratio("The same", times["warm"], "`notebook_launcher`", times["fork"], "s", 1)
    yield ratio("The same", times["warm"], "`notebook_launcher`, primed", times["primed"], "s", 1)
    yield ratio("The same", times["warm"], "torchrunx", times["torchrunx"], "s", 1)
    yield ratio(f"{what}, cold", times["cold"], "`!torchrun`", times["torchrun"], "s", 1.05)


def trainer(folder: Path, repeats: int) -> Iterator[str]:
    (folder / "step.py").write_text(TRAINER_STEP)
    with Kernel(folder) as kernel:
        kernel.run("import sys")
        cells = {"ours": f"{LAUNCH}{TRAINER_STEP}", "torchrun": f"{TORCHRUN} step.py"}
        times = in_turn({n: until_reached(kernel, cell) for n, cell in cells.items()}, repeats)
    what = "Cell sent to first `Trainer` step, warm"
    yield ratio(what, times["ours"], "`!torchrun`", times["torchrun"], "s", 0.15)


def bash_script(folder: Path, repeats: int) -> Iterator[str]:
    (folder / "step.py").write_text(DDP_STEP)
    (folder / "run.sh").write_text(f"{BIN}/torchrun --standalone --nproc-per-node 2 step.py\n")
    with Kernel(folder) as kernel:
        cells = {"ours": "%launch --devices cpu --wait run.sh", "bash": "!bash run.sh"}
        times = in_turn({n: until_reached(kernel, cell) for n, cell in cells.items()}, repeats)
    what = "A bash script that calls torchrun, to its first DDP step"
    yield ratio(what, times["ours"], "`!bash`", times["bash"], "s", 0.15)


def accelerate_launch(folder: Path, repeats: int) -> Iterator[str]:
    """Without `--multi_gpu`, Accelerate by itself starts only one process on a CPU."""
    (folder / "step.py").write_text(TRAINER_STEP)
    command = "accelerate launch --multi_gpu --num_processes 2 step.py"
    cells = {
        "typed": f"%launch --devices cpu --wait {command}",
        "engine": f"{LAUNCH} --engine accelerate{TRAINER_STEP}",
        "peer": f"!ACCELERATE_USE_CPU=true {BIN}/{command}",
    }
    with Kernel(folder) as kernel:
        times = in_turn({n: until_reached(kernel, cell) for n, cell in cells.items()}, repeats)
    what, peer = "A typed `accelerate launch`, to its first `Trainer` step", "`!accelerate launch`"
    yield ratio(what, times["typed"], peer, times["peer"], "s", 0.15)
    yield ratio("The same, by `--engine`", times["engine"], peer, times["peer"], "s", 0.15)


def restart(folder: Path, repeats: int) -> Iterator[str]:
    def since_crash(cell: str) -> float:
        kernel.run(cell)
        names = "crashed", "reached-0", "reached-1"
        crashed, *reached = (float((folder / name).read_text()) for name in names)
        assert min(reached) > crashed
        return max(reached) - crashed

    (folder / "crash.py").write_text(CRASH)
    cells = {
        "ours": "%launch -n 2 --devices cpu --wait --max-restarts 1 crash.py",
        "torchrun": f"{TORCHRUN} --max-restarts 1 crash.py",
    }
    with Kernel(folder) as kernel:
        kernel.run("import sys")
        times = in_turn({n: partial(since_crash, cell) for n, cell in cells.items()}, repeats)
    what = "A rank's exception to the next step, under `--max-restarts`"
    yield ratio(what, times["ours"], "`!torchrun`", times["torchrun"], "s", 0.2)


def warm_memory(folder: Path, repeats: int) -> Iterator[str]:
    """What is kept between launches, once a job with `Trainer` has been followed by a small one."""

    def kept() -> list[psutil.Process]:
        everything = psutil.process_iter(["cmdline"])
        return [p for p in everything if str(folder) in "".join((p.info["cmdline"] or [])[-1:])]

    def once_there_are(count: int) -> list[psutil.Process]:
        until(lambda: len(kept()) == count)
        time.sleep(1)  # they are warming their pages
        return kept()

    with Kernel(folder) as kernel:
        kernel.run(f"{LAUNCH}{DDP_STEP}")
        forkserver, *spares = sorted(once_there_are(5), key=psutil.Process.create_time)
        total = sum(process.memory_full_info().pss for process in (forkserver, *spares))
        own = sum(spare.memory_full_info().uss for spare in spares)
        yield bound("Memory of a spare supervisor, launcher and 2 ranks", [own], "MB", 100)
        yield bound("The same, with the forkserver and torch", [total], "MB", 500)
        for _ in range(2):
            kernel.run(f"{LAUNCH}{TRAINER_STEP}")
        total = sum(process.memory_full_info().pss for process in once_there_are(10))
        what = "The same, with transformers, and a child forkserver with DeepSpeed and its spares"
        yield bound(what, [total], "MB", 1000)


def load_extension(folder: Path, repeats: int) -> Iterator[str]:
    def in_new_kernel(cell: str) -> float:
        with Kernel(folder, load=False) as kernel:
            began = time.perf_counter()
            kernel.run(cell)
            return time.perf_counter() - began

    with Kernel(folder) as kernel:  # or the forkserver's imports would slow `import torch` down
        kernel.run("nblaunch.launch(print).wait();")
    cells = "%load_ext nblaunch", "import torch"
    times = in_turn({cell: lambda cell=cell: in_new_kernel(cell) for cell in cells}, repeats)
    yield ratio(f"`{cells[0]}`", times[cells[0]], f"`{cells[1]}`", times[cells[1]], "s", 0.15)


def large_tensor(folder: Path, repeats: int) -> Iterator[str]:
    """Both ways start warm ranks, so that only the tensor's journey differs."""
    cells = {"ours": TOUCH, "peer": TOUCH.replace("# load", "big = torch.load('big.pt')")}
    memory: dict[str, list[float]] = {name: [] for name in cells}
    with Kernel(folder) as kernel:
        kernel.run(
            "import os, torch\nfrom nblaunch.client import cleaning\nbig = torch.ones(250_000_000)"
        )

        def measure(name: str) -> float:
            save = "torch.save(big, 'big.pt')\n" if name == "peer" else ""
            magic = f"get_ipython().run_cell({LAUNCH + cells[name]!r}).raise_error()"
            seconds = until_reached(kernel, save + magic)()
            memory[name].append(kernel.value("sum(job.results())"))
            kernel.run("cleaning.clean([job.id])" + ("; os.remove('big.pt')" if save else ""))
            return seconds

        times = in_turn({name: lambda name=name: measure(name) for name in cells}, repeats)
    peer = "`torch.save`, `torch.load`"
    yield ratio("A 1 GB tensor sent to 2 ranks", times["ours"], peer, times["peer"], "s", 1)
    yield ratio("Its memory in both ranks", memory["ours"], peer, memory["peer"], "MB", 0.55)
