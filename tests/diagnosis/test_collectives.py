"""In a hang, the flight recorder says which collective each rank is in."""

import pickle
from types import SimpleNamespace

import pytest
import torch

import nblaunch
from nblaunch.compat.flight_recorder import oldest_unfinished, recorders
from nblaunch.diagnosis.collectives import PREFIX, collective_in, describe, explain_hang
from nblaunch.diagnosis.stacks import explain
from tests.diagnosis.test_stacks import REDUCING, dump
from tests.support import printed, until, write

PROGRAM = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    print("ready")
    if dist.get_rank() == 0:
        {}
    else:
        {}
"""
records_gloo = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="gloo has no flight recorder"
)


def hanging(first, second, **env):
    program = write("train.py", PROGRAM.format(first, second))
    job = nblaunch.launch(program, nproc=2, devices="cpu", env={"NBLAUNCH_SILENCE": 1, **env})
    printed(job, "ready", times=2)
    return job


@records_gloo
def test_ranks_in_different_collectives_are_shown_with_size_and_line():
    job = hanging("dist.all_reduce(torch.ones(40, 50))", "dist.broadcast(torch.arange(8), 0)")
    hang = until(lambda: "in broadcast of" in (hang := job.status().hang) and hang)
    assert "Rank 0 waits in all_reduce at train.py:10" in hang
    assert "Rank 0 is in all_reduce of 2,000 float32 values (number " in hang
    assert "Rank 1 is in broadcast of 8 int64 values (number " in hang
    assert "begun at train.py:12: dist.broadcast(torch.arange(8), 0)." in hang
    assert collective_in(job.stacks()[0]).startswith("all_reduce of 2,000 float32 values")


@records_gloo
def test_the_all_reduce_of_ddp_is_shown_and_the_rank_that_never_came():
    job = hanging("model(torch.ones(4)).sum().backward()", "time.sleep(600)")
    hang = until(lambda: "train.py:12" in (hang := job.status().hang) and "values" in hang and hang)
    assert "Rank 0 is in all_reduce of 20 float32 values" in hang
    assert hang.endswith("Rank 1 is in no collective.")


def test_with_the_recorder_off_the_diagnosis_is_that_of_the_stacks():
    job = hanging("dist.barrier()", "time.sleep(600)", TORCH_FR_BUFFER_SIZE=0)
    expected = (
        "Rank 0 waits in barrier at train.py:10: dist.barrier(). "
        "Rank 1 differs: it is at train.py:12: time.sleep(600)."
    )
    assert until(lambda: job.status().hang == expected)


def test_a_torch_without_a_recorder_has_none_to_read():
    assert recorders(SimpleNamespace(_C=SimpleNamespace())) == []
    stacks = {0: REDUCING, 1: dump(5)}
    assert explain_hang(stacks) == explain(stacks)


def test_of_the_collectives_that_nccl_has_queued_the_oldest_unfinished_one_counts():
    def entry(number, state, retired):
        return {
            "profiling_name": "nccl:_all_gather_base",
            "process_group": ("3", "mesh_dp"),
            "collective_seq_id": number,
            "time_created_ns": number,
            "input_sizes": [[2, 512]],
            "input_dtypes": ["BFloat16"],
            "state": state,
            "retired": retired,
        }

    states = ("completed", True), ("completed", False), ("started", False), ("scheduled", False)
    trace = pickle.dumps({"entries": [entry(n, *state) for n, state in enumerate(states)]})
    assert describe(oldest_unfinished([lambda: trace])) == (
        "_all_gather_base of 1,024 bfloat16 values (number 2 in process group 3)"
    )


def test_ranks_at_one_line_are_not_said_to_agree_if_their_sizes_differ():
    stacks = {rank: f"{REDUCING}{PREFIX}all_reduce of {rank} values\n" for rank in range(1024)}
    assert "No rank differs" in explain(stacks)
    assert "No rank differs" not in explain_hang(stacks) and len(explain_hang(stacks)) < 400
