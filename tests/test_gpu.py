"""What the doctor checks, on however many GPUs there are. Only `-m gpu` runs these."""

import os
import sys
from dataclasses import replace

import pytest

import nblaunch
from nblaunch.planning.machine import detect_machine
from nblaunch.selftest.doctor import JOB_CHECKS
from nblaunch.selftest.job_checks import JobChecks
from nblaunch.selftest.report import Skipped
from tests.support import write

pytestmark = pytest.mark.gpu


@pytest.fixture
def found():
    return detect_machine(sys.executable, os.environ).gpus


def test_the_gpus_that_are_found_are_those_that_torch_has(found):
    import torch

    theirs = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    assert [gpu.name for gpu in found] == [gpu.name for gpu in theirs]
    if hasattr(theirs[0], "uuid"):
        assert [gpu.uuid[4:] for gpu in found] == [str(gpu.uuid) for gpu in theirs]


@pytest.mark.parametrize("name", JOB_CHECKS)
def test_a_check_of_the_doctor_passes(found, folder, name):
    try:
        assert found and getattr(JobChecks(found, str(folder)), JOB_CHECKS[name])()
    except Skipped as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("name", ["DDP", "FSDP"])
def test_fp16_trains_as_on_a_card_without_bf16(found, folder, name):
    checks = JobChecks(tuple(replace(gpu, bf16=False) for gpu in found), str(folder))
    assert "in fp16" in getattr(checks, JOB_CHECKS[name])()


@pytest.mark.parametrize(
    "options",
    [{"precision": "bf16"}, {"strategy": "fsdp"}, {"strategy": "fsdp", "precision": "bf16"}],
    ids=str,
)
def test_an_estimate_is_near_the_peak_of_the_gpus_allocator(found, folder, options):
    if "precision" in options and not all(gpu.bf16 for gpu in found):
        pytest.skip("needs bf16")
    assert "a real rank took" in JobChecks(found, str(folder)).estimate(**options)


def test_an_estimate_knows_the_gpus_memory_and_takes_none_of_it(found):
    def train():
        import torch

        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        model = torch.nn.Linear(1 << 20, 1 << 20, device="cuda")  # 4 TiB
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.ones(1, 1 << 20, device="cuda")).sum().backward()
            optimizer.step()

    estimate = nblaunch.estimate(train)
    assert estimate.device_memory == min(gpu.total_bytes for gpu in found)
    assert estimate.fits is False


def test_a_checkpoint_under_the_programs_own_nccl_uses_each_ranks_gpu(found):
    def train():
        import torch

        torch.distributed.init_process_group("nccl")  # and no set_device
        model = torch.nn.Linear(1, 1).to(f"cuda:{os.environ['LOCAL_RANK']}")
        nblaunch.config().save(1, model=model)
        return [i for i in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(i)]

    assert nblaunch.launch(train).results() == [[rank] for rank in range(len(found))]


def test_a_scripts_ranks_and_restarted_ones_are_forks_that_can_use_their_gpus(found):
    program = """
        import os, sys
        is_fork = "torch" in sys.modules
        import torch
        torch.manual_seed(0)
        total = torch.randn(64, 64, device=f"cuda:{os.environ['LOCAL_RANK']}").square().sum()
        print(is_fork, total.item().hex())
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
        """
    write("t.py", program)
    write("run.sh", f"torchrun --standalone --max-restarts 1 --nproc-per-node {len(found)} t.py")
    warm, cold = (nblaunch.launch("run.sh", cold=cold).wait() for cold in (False, True))
    assert (warm.state, warm.status().start) == ("succeeded", "warm"), warm.status().cold_because
    bits = cold.logs(rank=0).split()[-1]
    assert warm.logs(rank=0).splitlines()[-1] == f"True {bits}"
