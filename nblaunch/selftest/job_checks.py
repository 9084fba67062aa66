"""The checks that launch real jobs, on every GPU or on two CPU ranks."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from nblaunch.backends.warm.pool import why_no_forkserver
from nblaunch.client.estimating import estimate_submission
from nblaunch.client.job import Job
from nblaunch.client.launching import launch
from nblaunch.client.submission import submission_of
from nblaunch.compat.versions import ESTIMATE, FSDP2, FSDP2_ON_CPU
from nblaunch.selftest import programs
from nblaunch.selftest.report import Failed, Skipped
from nblaunch.selftest.setup_checks import last_line
from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.system.nvml import Gpu, gpu_usage
from nblaunch.system.waiting import wait_until

_TIMEOUT = 180.0  # seconds for one job
_RELEASE_TIMEOUT = 20.0  # seconds for the driver to free the memory of a process that has ended
_HUNG = (
    "If ranks on GPUs hang in a collective, try NCCL_P2P_DISABLE=1, and see what NCCL_DEBUG=INFO "
    "prints. If the machine was only busy, run the doctor again."
)
# The width of the model, which has to dwarf the workspaces of CUDA's libraries, and the tolerance.
_ESTIMATED_ON_GPUS, _ESTIMATED_ON_A_CPU = (1024, 0.1), (128, 0.05)
_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}
_SEND_TENSOR = """
import json, sys, torch
from nblaunch.selftest.job_checks import round_trip
print(json.dumps(round_trip(torch.arange(1e6, device=sys.argv[1]))))
"""


@dataclass
class JobChecks:
    """Each method returns what it saw, or raises Failed or Skipped."""

    gpus: tuple[Gpu, ...]
    folder: str  # for what the jobs write

    def warm_launch(self) -> str:
        if reason := why_no_forkserver(os.environ):
            raise Skipped(f"Jobs start cold here: {reason}.")
        with self._job(programs.where) as job:
            devices, status = _results(job), job.status()
        if status.start != "warm":
            fix = "Jobs still run, with a slower start. Remove that cause if you can."
            raise Failed(f"The job started cold: {status.cold_because}.", fix)
        return f"It ran on {', '.join(devices)}."

    def cold_launch(self) -> str:
        with self._job(programs.where, cold=True) as job:
            return f"It ran on {', '.join(_results(job))}."

    def launch_after_cuda(self) -> str:
        if not self.gpus:
            raise Skipped("There is no GPU.")
        self._tensor_from_new_process()
        return "A process that had used CUDA launched a job."

    def tensor(self) -> str:
        self._tensor_from_new_process()
        kind = "CUDA" if self.gpus else "CPU"
        return f"A {kind} tensor arrived on the rank's device, and its result came back."

    def all_reduce(self) -> str:
        with self._job(programs.all_reduce) as job:
            correct, speeds = zip(*_results(job), strict=True)
        if not all(correct):
            fix = "Try NCCL_P2P_DISABLE=1, and have the machine's links between GPUs checked."
            raise Failed("The sum over the ranks is wrong.", fix)
        if len(speeds) == 1:
            return "It ran on one GPU, which has no link to measure."
        return f"{len(speeds)} ranks, bus bandwidth {min(speeds) / 1e9:.2f} GB/s."

    def log(self) -> str:
        with self._job(programs.logs_tensors, nproc=1) as job:
            (no_wait,) = _results(job)
            values = list(job.metrics().get("value", ()))
        if values != programs.LOGGED:
            raise Failed(f"log() recorded {values}, and not {programs.LOGGED}.")
        if no_wait is False:
            raise Failed("log() waited for the GPU.", "Unset CUDA_LAUNCH_BLOCKING, if it is set.")
        return "Tensors were logged" + (" with no wait for the GPU." if no_wait else " on the CPU.")

    def ddp(self) -> str:
        return self._train("ddp")

    def fsdp(self) -> str:
        if reason := (FSDP2 if self.gpus else FSDP2_ON_CPU).why_unavailable():
            raise Skipped(reason)
        return self._train("fsdp")

    def checkpoint(self) -> str:
        with self._job(programs.resumes) as job:
            for first, again in _results(job):
                if any(abs(a - b) > 1e-4 * abs(a) for a, b in zip(first, again, strict=True)):
                    raise Failed(f"After a restore the losses were {again}, and not {first}.")
        return "A restored run repeated its losses."

    def estimate(self, **options: Any) -> str:
        if reason := ESTIMATE.why_unavailable():
            raise Skipped(reason)
        width, tolerance = _ESTIMATED_ON_GPUS if self.gpus else _ESTIMATED_ON_A_CPU
        with self._job(programs.peak_memory, (True, width), **options) as job:
            real = min(_results(job))  # gloo's threads may hold a buffer of one rank longer
        options |= {**self._where, "time_limit": _TIMEOUT}
        submission = submission_of(programs.peak_memory, (False, width), options)
        estimated = estimate_submission(submission, submission.spec.options).peak_bytes
        figures = f"{format_size(estimated)}, and a real rank took {format_size(real)}."
        if abs(estimated - real) > tolerance * real:
            fix = "Jobs are not affected. Do not rely on estimates here, and please report it."
            raise Failed(f"The estimate is off by over {tolerance:.0%}: {figures}", fix)
        return f"The estimate was {figures}"

    def out_of_memory(self) -> str:
        with self._job(programs.runs_out_of_memory, nproc=1) as job:
            _wait(job, lambda: job.ended)
            failure, expected = job.failure, "gpu-oom" if self.gpus else "host-oom"
        if not failure or failure.kind != expected:
            seen = f"{failure.kind}: {failure.message}" if failure else "no failure"
            raise Failed(f"The diagnosis should be {expected}, and is {seen}.")
        return f"It was diagnosed as {expected}."

    def stop(self) -> str:
        gpu = min(self.gpus, key=lambda gpu: gpu.used_bytes, default=None)
        where = {"devices": (gpu.index,)} if gpu else {}
        with self._job(programs.holds_memory, nproc=1, **where) as job:
            _wait(job, lambda: job.ended or programs.HOLDING in job.logs())
            if job.ended:
                _results(job)
            ranks, during = job.ranks().latest(), gpu and gpu_usage(gpu.uuid)[1]
            job.stop()
        if any(rank.id.is_alive() for rank in ranks):
            raise Failed("A rank is alive after Stop.", "See its state with ps, and dmesg.")
        if not gpu:
            return "The rank's process has ended."
        if not during:
            raise Skipped("The rank's process has ended, but NVML cannot measure its GPU.")

        def freed() -> int:
            now = gpu_usage(gpu.uuid)[1]
            return 0 if now is None else max(during - now, 0)

        if not wait_until(lambda: freed() >= programs.HELD_BYTES, _RELEASE_TIMEOUT):
            fix = "See with nvidia-smi which process holds it. Another program may have taken it."
            raise Failed(f"Only {freed() >> 20} MiB of GPU memory came back.", fix)
        return f"{freed() >> 20} MiB of GPU memory came back."

    def _train(self, strategy: str) -> str:
        precision = "bf16" if all(gpu.bf16 for gpu in self.gpus) else "fp16"
        with self._job(programs.trains, strategy=strategy, precision=precision) as job:
            errors, firsts, lasts, dtypes, outputs = zip(*_results(job), strict=True)
        if set(dtypes) != {_DTYPES[precision]}:
            raise Failed(f"The layers ran in {dtypes[0]}, and not in {precision}.")
        if not all(error < 0.1 for error in errors):
            raise Failed(f"The gradient differs by {errors[0]:.0%} from that of one process.")
        if not all(last < first / 2 for first, last in zip(firsts, lasts, strict=True)):
            raise Failed(f"The loss went from {firsts[0]:.3g} to {lasts[0]:.3g} in {precision}.")
        # Different models of GPU may round differently.
        if not all(max(values) - min(values) < 0.05 for values in zip(*outputs, strict=True)):
            raise Failed("The ranks ended with different weights.")
        ranks = count(len(firsts), "rank")
        return f"{ranks} in {precision}: the loss fell from {firsts[0]:.2f} to {lasts[0]:.2f}."

    @functools.cached_property
    def _round_trip(self) -> "subprocess.CompletedProcess[str]":
        """In a new process, or the caller would hold a CUDA context until it ends."""
        command = [sys.executable, "-c", _SEND_TENSOR, "cuda" if self.gpus else "cpu"]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")

    def _tensor_from_new_process(self) -> None:
        if self._round_trip.returncode:
            raise Failed(f"{last_line(self._round_trip.stderr)}.")
        status, *texts = json.loads(last_line(self._round_trip.stdout))
        if status != "passed":
            raise (Failed if status == "failed" else Skipped)(*texts)

    @property
    def _where(self) -> dict[str, Any]:
        return {} if self.gpus else {"nproc": 2, "devices": "cpu"}

    def _job(
        self, program: Callable[..., Any], args: tuple[Any, ...] = (), **options: Any
    ) -> AbstractContextManager[Job]:
        return _launched(program, args, {**self._where, "output_dir": self.folder, **options})


def round_trip(tensor: Any) -> list[str]:
    """Sends a tensor to a rank and back. Returns the check's status, and its cause and fix."""
    options = {"nproc": 1, "devices": None if tensor.is_cuda else "cpu"}
    try:
        with _launched(programs.doubled, (tensor,), options) as job:
            ((arrived, result),) = _results(job)
    except Failed as failure:
        return ["failed", str(failure), failure.fix]
    except Skipped as reason:
        return ["skipped", str(reason)]
    if not arrived or not result.cpu().equal(2 * tensor.cpu()):
        return ["failed", "The tensor did not reach the rank's device, or came back changed."]
    return ["passed"]


@contextlib.contextmanager
def _launched(program: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Iterator[Job]:
    """The job leaves nothing behind, also if the doctor is interrupted."""
    job = launch(program, args, name="doctor", time_limit=2 * _TIMEOUT, **options)
    try:
        yield job
    finally:
        job.delete()


def _wait(job: Job, condition: Callable[[], bool]) -> None:
    if not wait_until(lambda: condition() or job.state == "queued", _TIMEOUT):
        raise Failed(f"The job was still {job.state} after {_TIMEOUT:.0f} s.", _HUNG)
    if (status := job.status()).state == "queued":
        raise Skipped(f"Your other jobs hold the GPUs. {status.detail}")


def _results(job: Job) -> list[Any]:
    _wait(job, lambda: job.ended)
    if failure := job.failure:
        raise Failed(failure.message, failure.advice)
    return job.results()
