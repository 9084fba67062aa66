"""`log()` of CUDA tensors: with stand-ins whose copies arrive when a test says so, and on a GPU."""

import ctypes
import math
import threading

import pytest
import torch

from nblaunch import LaunchError, log
from nblaunch.rank import metrics, scalars
from tests.support import until


@pytest.fixture(autouse=True)
def job(rank):
    rank.start()


def lost(rank):
    notices = rank.events("noticed")
    return " ".join(notice["message"] for notice in notices if notice["kind"] == "data-lost")


class FakeGpu:
    def __init__(self):
        self.copies, self.threads = [], set()
        self.error, self.capturing = None, False

    def tensor(gpu, value, **options):
        class OnGpu(torch.Tensor):
            is_cuda = True

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                gpu.threads.add(threading.current_thread())
                if function is not torch.Tensor.copy_:
                    return super().__torch_function__(function, types, args, kwargs)
                if gpu.error:
                    raise gpu.error
                slot, source = args
                assert kwargs == {"non_blocking": True} and slot.dtype == source.dtype
                assert not slot.is_inference()
                gpu.copies.append((slot.data_ptr(), source.item()))
                return slot

        return torch.tensor(value, **options).as_subclass(OnGpu)

    def finish(self, first=0):
        while self.copies[first:]:
            address, value = self.copies.pop(first)
            ctypes.c_double.from_address(address).value = value


@pytest.fixture
def gpu(monkeypatch):
    gpu, empty = FakeGpu(), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory, **more: empty(*args, **more))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(scalars, "_free_slots", [])
    monkeypatch.setattr(scalars, "_blocks", [])
    yield gpu
    metrics.reset()


def test_values_arrive_exact_and_in_order_with_no_torch_call_in_the_thread(rank, gpu):
    with torch.inference_mode():
        log(x=gpu.tensor([[0.1]], dtype=torch.float64), n=gpu.tensor(2**40 + 1))
    log(x=gpu.tensor(math.nan, dtype=torch.bfloat16))
    log(x=3.0)
    assert rank.points() == []
    gpu.finish()
    until(lambda: len(rank.points()) == 3)
    first, second, third = rank.points()
    assert (first, third) == ((0, {"x": 0.1, "n": 2**40 + 1}), (2, {"x": 3.0}))
    assert math.isnan(second[1]["x"])
    assert gpu.threads == {threading.current_thread()}


def test_slots_are_used_again_and_show_no_earlier_value(rank, gpu, monkeypatch):
    monkeypatch.setattr(scalars, "_SLOTS_PER_BLOCK", 2)
    for first in (0, 3):
        for step in range(first, first + 3):
            log(step=step, x=gpu.tensor(step))
        gpu.finish()
        metrics.reset()
    assert rank.points() == [(step, {"x": step}) for step in range(6)]
    assert len(scalars._blocks) == 2
    assert not scalars.to_scalar("x", gpu.tensor(9)).is_ready()


def test_a_cuda_error_loses_only_its_value_and_says_so_once(rank, gpu, capsys):
    gpu.error = RuntimeError("CUDA error: out of memory\nCompile with…")
    log(x=gpu.tensor(0), lr=0.5)
    log(x=gpu.tensor(1))
    gpu.error = None
    log(x=gpu.tensor(2))
    gpu.finish()
    until(lambda: rank.points() == [(0, {"lr": 0.5}), (2, {"x": 2})])
    assert "on rank 0: CUDA error: out of memory." in lost(rank)
    assert capsys.readouterr().err.count("log() lost x at step") == 1


def test_a_copy_that_is_late_holds_up_no_other_and_is_still_written(rank, gpu, monkeypatch):
    monkeypatch.setattr(metrics, "_COPY_TIMEOUT", 0.1)
    log(x=gpu.tensor(7), lr=0.5)
    log(x=1.0)
    until(lambda: rank.points() == [(0, {"lr": 0.5}), (1, {"x": 1})])
    log(x=gpu.tensor(2))
    gpu.finish(first=1)
    until(lambda: rank.points()[2:] == [(2, {"x": 2})])
    gpu.finish()
    until(lambda: rank.points()[3:] == [(0, {"x": 7})])
    assert lost(rank) == ""


def test_a_copy_that_never_arrives_is_named_at_the_end(rank, gpu, monkeypatch):
    monkeypatch.setattr(metrics, "_COPY_TIMEOUT", 0.01)
    log(x=gpu.tensor(0))
    log(x=1.0)
    metrics.reset()
    assert rank.points() == [(1, {"x": 1})]
    assert "lost x at step 0 on rank 0: the GPU has failed or is stuck" in lost(rank)


def test_a_cuda_tensor_is_refused_during_a_capture(rank, gpu):
    gpu.capturing = True
    with pytest.raises(LaunchError, match=r"cannot read loss while a CUDA graph.*replay"):
        log(loss=gpu.tensor(1))
    log(lr=torch.tensor(0.5))
    assert (rank.points(), gpu.copies) == ([(0, {"lr": 0.5})], [])


@pytest.mark.gpu
def test_a_graph_is_captured_while_the_thread_waits_for_a_value(rank):
    x, graph, busy = torch.ones((), device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    log(x=x + 0)  # it allocates the pinned memory and loads the kernels, which may wait
    until(rank.points)
    with torch.cuda.stream(busy):
        torch.cuda._sleep(2 * 10**9)  # cycles
        log(x=x)
    with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would wait for `busy`
        graph.capture_begin(capture_error_mode="global")
        y = x + 1
        with pytest.raises(LaunchError, match="CUDA graph"):
            log(x=y)
        until(lambda: len(rank.points()) == 2)
        graph.capture_end()
    graph.replay()
    log(x=y)
    until(lambda: rank.points() == [(0, {"x": 1}), (1, {"x": 1}), (2, {"x": 2})])
