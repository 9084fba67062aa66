"""From a real kernel, in an untidy state, to two real ranks and back."""

import pytest

from tests.kernels import Kernel
from tests.support import write

EARLIER = [
    "from __future__ import annotations",
    """
import dataclasses, inspect, os, sys, threading, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
import beside
lock = threading.Lock()
threading.Thread(target=lock.acquire).start()
(torch.rand(300, 300, requires_grad=True) @ torch.rand(300, 300)).sum().backward()
with open("beside.py") as f: pass
""",
    """
@dataclasses.dataclass
class Sizes:
    width: int = 1

class Net(nn.Linear):
    def name(self): return "old"
""",
    """
!true
class Net(nn.Linear):
    def name(self) -> Later: return "new"

class Rows(Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return torch.tensor([float(index)])

def collate(rows): return torch.stack(rows) + beside.OFFSET
""",
    "%%time\ndef timed(): return 'timed'",
    "model, job = lock, lock",
]
CELL = """%%launch -n 2 --devices cpu --as job
import torch.distributed as dist
dist.init_process_group("gloo")
def unknown(x: Later): pass
model = nn.parallel.DistributedDataParallel(Net(Sizes().width, 1))
loader = DataLoader(Rows(), 2, collate_fn=collate, num_workers=1, multiprocessing_context="spawn")
if dist.get_rank() == 0:
    (batch,) = loader
    display(batch.tolist())
    with open("saved.pt", "wb") as f: torch.save(model.module, f)
if dist.get_rank() == 0: assert f.closed
@dataclasses.dataclass
class Report:
    facts: tuple
sizes = [None, None]
dist.all_gather_object(sizes, Sizes(dist.get_rank()))
facts = timed(), beside.PID == os.getpid(), inspect.getsource(Net), inspect.getsource(Sizes)
model.module, sizes, Report(facts)
"""


@pytest.fixture(scope="module")
def used(module_folder):
    module = write("beside.py", "import os\nPID, OFFSET = os.getpid(), 1\n")
    with Kernel(module_folder) as kernel:
        for cell in EARLIER:
            kernel.run(cell)
        module.write_text(module.read_text().replace("1", "5"))
        kernel.run(CELL)
        kernel.run("(net, sizes, report), (other, _, other_report) = job.results()")
        yield kernel


def test_the_newest_definitions_and_modules_reach_the_ranks_and_their_workers(used):
    assert used.value("job.logs(rank=0).splitlines()[-1]") == "[[5.0], [6.0]]"
    assert used.value("report.facts") == (
        "timed",
        True,
        'class Net(nn.Linear):\n    def name(self) -> Later: return "new"\n',
        "@dataclasses.dataclass\nclass Sizes:\n    width: int = 1\n",
    )


def test_results_are_of_the_kernels_classes_and_alike_across_ranks(used):
    assert used.value("type(net) is Net and torch.equal(net.weight, other.weight)")
    assert used.value("sizes == [Sizes(0), Sizes(1)] and report == other_report")
    assert used.value("type(torch.load('saved.pt', weights_only=False)) is Net")


def test_a_job_and_the_shell_are_named_as_what_cannot_be_sent(used):
    assert "`job` is a Job" in used.attempt("%%launch\njob.result()").error
    used.run("shell = get_ipython()")
    assert "`shell` is the IPython shell" in used.attempt("%%launch\nshell").error


def test_a_cell_that_lists_its_globals_finds_the_users_and_not_ipythons(used):
    used.run("rate = 0.25\nrate")
    used.run(
        "%%launch -n 1 --devices cpu --as listed\n"
        "[k for k, v in globals().items() if isinstance(v, (float, nn.Module)) or k == 'Out']"
    )
    assert used.value("sorted(listed.result())") == ["net", "other", "rate"]
