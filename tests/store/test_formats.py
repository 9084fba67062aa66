"""Run folders as each released format wrote them. These files are never written again."""

import shutil
from pathlib import Path

import nblaunch


def test_format_1_opens_whole(folder):
    shutil.copytree(Path(__file__).with_name("format-1"), folder.parent / "home")
    broken, done = nblaunch.jobs(all=True)

    assert (done.name, done.state, done.plan.lr, done.plan.world_size) == (
        "done",
        "succeeded",
        0.5,
        2,
    )
    assert done.spec.options.params == {"width": 8}
    assert done.logs(rank=1) == "width 8\n"
    assert done.metrics()["loss"].to_dict() == {0: 1.0, 1: 2.0, 2: 3.0}
    assert done.summary().series[0].last == 3.0
    assert [result["weight"].tolist() for result in done.results()] == [[0, 1.5], [2, 1.5]]

    failure = broken.failure
    assert (broken.state, failure.rank, failure.kind) == ("failed", 0, "exception")
    assert failure.message == "ValueError: bad batch"
