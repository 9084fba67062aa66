"""Timing on a GPU: with a stand-in for CUDA's queue and events, and on real cards."""

import pytest

import nblaunch
from nblaunch.store.timing import PeakMemory, peak_memory, read_timings
from tests.cells import run_cell
from tests.support import printed, until, write

# Kernels take their time after the call has returned. An event that is read too early raises, and
# there is no way to wait for one.
STAND_IN = """
import time, types, torch
from nblaunch.integrations import clocks

class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def query(self):
        return time.monotonic() >= self.time

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return 1000 * (end.time - self.time)

class Stream:
    free_at, is_capturing = 0, False

    def launch(self, seconds):
        self.free_at = max(self.free_at, time.monotonic()) + seconds

    def record_event(self, event):
        assert not self.is_capturing
        event.time = max(self.free_at, time.monotonic())
        return event

stream, peaks = Stream(), iter([1, 7000])
clocks.torch = types.SimpleNamespace(cuda=types.SimpleNamespace(
    Event=Event,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    current_stream=lambda device: stream,
    get_device_name=lambda device: "NVIDIA L4",
    is_current_stream_capturing=lambda: stream.is_capturing,
    max_memory_allocated=lambda device=0: next(peaks, 5000),
))

def collate(rows):
    time.sleep({loading})
    return rows

weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
optimizer.register_step_post_hook(lambda *_: stream.launch(0.03))
for step, _ in enumerate(torch.utils.data.DataLoader(range(9), collate_fn=collate)):
    stream.launch({kernels})
    stream.is_capturing = step == 3
    weight.sum().backward()
    optimizer.step()
    stream.is_capturing = False
time.sleep(max(0, stream.free_at - time.monotonic()))
"""


def test_a_wait_for_data_that_queued_kernels_cover_takes_no_time():
    job = run_cell(STAND_IN.format(loading=0.1, kernels=0.27), nproc=1)
    assert dict(job.timing().loc[0]) == pytest.approx({"step": 0.3, "data": 0, "optimizer": 0.03})
    assert (job.notices, read_timings(job.run)[0].card) == ([], "NVIDIA L4")
    assert peak_memory(job.run) == PeakMemory(7000, "allocated")  # though it was reset since


def test_the_time_in_which_the_gpu_runs_dry_is_the_wait_for_data():
    timing = run_cell(STAND_IN.format(loading=0.3, kernels=0.07), nproc=1).timing().loc[0]
    assert dict(timing) == pytest.approx({"step": 0.3, "data": 0.2, "optimizer": 0.03}, abs=0.04)


ON_GPUS = """
    import os, time, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank, last = dist.get_rank(), dist.get_world_size() - 1

    def collate(rows):
        time.sleep(0.2 * (rank == last))
        return torch.ones(256, 1024).pin_memory()

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for step, x in enumerate(torch.utils.data.DataLoader(range(10**6), collate_fn=collate)):
        torch.cuda.set_sync_debug_mode("error" if 3 < step < 20 else "default")
        model(x.cuda(non_blocking=True)).sum().backward()
        optimizer.step()
        if step == 20:
            print("peak", torch.cuda.max_memory_allocated())
        if os.path.exists("hang") and rank == last:
            time.sleep(600)
"""


@pytest.mark.gpu
def test_real_gpus_are_timed_with_no_sync_and_profiled():
    job = nblaunch.launch(write("train.py", ON_GPUS))
    printed(job, "peak", times=job.plan.world_size)
    last, peak = job.plan.world_size - 1, peak_memory(job.run)
    assert job.timing()["data"][last] == pytest.approx(0.2, abs=0.03)
    assert peak.kind == "allocated" and f"peak {peak.bytes}" in job.logs()
    (notice,) = job.notices
    assert notice.kind == ("slow-rank" if last else "input-bound")

    summary = job.profile(steps=3).summary
    assert summary["data"][last] == pytest.approx(0.2, abs=0.03)
    assert (summary["compute"] > 0).all() and (summary["compute"] < 0.05).all()
    if last:
        assert notice.message.startswith(f"Rank {last} holds up")
        assert summary["communication"][0] == pytest.approx(0.2, abs=0.05)


@pytest.mark.gpu
def test_nccls_flight_recorder_names_the_collective_in_a_hang():
    env = {"NBLAUNCH_SILENCE": 5, "TORCH_NCCL_TRACE_BUFFER_SIZE": 2000}
    write("hang", "")
    job = nblaunch.launch(write("train.py", ON_GPUS), env=env)
    if job.plan.world_size == 1:
        pytest.skip("needs two GPUs")
    until(lambda: "is in no collective" in job.status().hang)
    assert " values (number " in job.status().hang
