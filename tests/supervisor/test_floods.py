"""Far too much output, from real ranks. What it costs in time and memory is in the benchmarks."""

import json

import nblaunch
from tests.support import until


def largest_message(kernel):
    return max(len(json.dumps(message["content"], default=str)) for message in kernel.drain())


def test_a_million_lines_and_points_are_all_kept_and_the_view_stays_small(kernel):
    kernel.run(
        "%%launch --wait\n"
        "for step in range(1_000_000):\n"
        "    print(f'line {step}')\n"
        "    nblaunch.log(step=step, loss=9 if step == 654_321 else 1)"
    )
    (job,) = nblaunch.jobs()
    until(lambda: job.settled)
    assert job.run.log("rank-0").read_bytes().count(b"\n") == 1_000_000
    assert job.logs(rank=0, tail=1) == "line 999999\n"
    assert len(job.metrics()) == 1_000_000
    (loss,) = job.summary().series
    assert len(loss.steps) <= 1000
    assert max(loss.values) == 9
    assert largest_message(kernel) < 300_000


def test_bad_bytes_a_huge_line_and_a_thousand_names_break_nothing(kernel):
    shown = kernel.run(
        "%%launch --wait\n"
        "import os\n"
        "os.write(1, b'caf\\xe9 \\xff\\xfe\\n')\n"
        "print('x' * 20_000_000)\n"
        "nblaunch.log({f'metric {n}': n for n in range(1000)}, step=0)\n"
        "print('the end')"
    )
    (job,) = nblaunch.jobs()
    assert "the end" in str([m["content"] for m in shown.messages if "display" in m["msg_type"]])
    assert job.logs(rank=0).splitlines() == ["caf\ufffd \ufffd\ufffd", "x" * 20_000_000, "the end"]
    assert job.metrics().shape == (1, 1000)
    assert len(job.summary().series) + job.summary().more_names == 1000
    assert largest_message(kernel) < 300_000
