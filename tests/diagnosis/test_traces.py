"""Where a step goes, in made-up traces of the form that torch's profiler writes."""

import math

import pytest

from nblaunch.diagnosis.traces import read_trace
from nblaunch.store.requests import STEP_MARK

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def event(name, begin, end, cat="cpu_op", tid=1, **args):
    times = {"ts": begin * 1e6, "dur": (end - begin) * 1e6}
    return {"ph": "X", "name": name, "cat": cat, "tid": tid, "args": args, **times}


def trace(marks, *events):
    marked = (event(STEP_MARK, at, at, "user_annotation") for at in marks)
    return read_trace({"traceEvents": [{"ph": "M"}, *marked, *events]})


def test_on_a_cpu_communication_counts_only_where_nothing_is_computed():
    profile = trace(
        [10, 20, 30],
        event("aten::mm", 0, 9),  # before the first step
        event(LOADER, 10, 14, "user_annotation"),
        event("aten::stack", 13, 14),
        event("aten::linear", 14, 20),
        event("aten::addmm", 15, 20),
        event("gloo:all_reduce", 18, 26, "user_annotation", tid=2),
        event("aten::copy_", 21, 22, tid=2),
        event("aten::add", 23, 27),  # of a DTensor, which waits inside
        event("_c10d_functional::wait_tensor", 24, 26),
    )
    assert (profile.data, profile.compute, profile.communication, profile.idle) == (
        2,
        5.5,
        2.5,
        None,
    )
    assert profile.operations == {
        "aten::stack": (0.5, 0.5),
        "aten::linear": (0.5, 0.5),
        "aten::addmm": (2.5, 0.5),
        "aten::add": (1, 0.5),
    }


def test_with_no_loader_the_wait_for_data_is_not_known():
    assert math.isnan(trace([0, 1]).data)


def test_on_a_gpu_the_step_is_that_of_the_kernels_which_it_has_launched():
    def kernel(name, launched, begin, end):
        launch = event("cudaLaunchKernel", launched, launched, "cuda_runtime", correlation=launched)
        return launch, event(name, begin, end, "kernel", tid=7, correlation=launched)

    profile = trace(
        [10, 17],
        *kernel("of the step before", 9, 9, 12),
        event(LOADER, 10, 14, "user_annotation"),
        *kernel("gemm", 15, 15, 20),
        *kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 16, 18, 24),
        event("nccl:all_reduce", 16, 17, "user_annotation"),
    )
    parts = profile.data, profile.compute, profile.communication, profile.idle
    assert (parts, profile.operations) == ((2, 5, 4, 1), {"gemm": (5, 1)})


def test_a_trace_without_marks_is_refused():
    with pytest.raises(ValueError):
        trace([], event("aten::mm", 0, 1))
