import json
import os
import shutil

import pytest

import nblaunch
from tests.support import until
from tests.views.generated import Generated


@pytest.fixture
def job():
    job = nblaunch.launch(lambda: nblaunch.log(step=1, loss=2.0) or print("hello"), name="first")
    until(lambda: job.settled)
    return job


def test_jobs_are_listed_by_folder_and_found_by_name_or_id(job, folder):
    (folder / "other").mkdir()
    os.chdir("other")
    assert nblaunch.jobs() == []
    assert nblaunch.jobs(all=True) == [job]
    assert (
        nblaunch.attach("first") == nblaunch.attach(job.id) == nblaunch.attach(job.id[-6:]) == job
    )
    with pytest.raises(nblaunch.LaunchError, match="Did you mean 'first'"):
        nblaunch.attach("frist")


def test_a_newer_format_is_refused_and_hides_no_other_job(job):
    newer = job.dir.with_name("20990101-000000-abcdef")
    shutil.copytree(job.dir, newer)
    (newer / "job.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(nblaunch.LaunchError, match=r"format 99.*Upgrade nblaunch"):
        nblaunch.attach(newer.name)
    assert nblaunch.jobs() == [job]
    assert "format 99" in nblaunch.jobs().unreadable[0]


def test_torn_files_lose_nothing_that_was_whole(job):
    for path in (job.run.metrics(0), job.run.events(0)):
        with path.open("a") as file:
            file.write('{"step": 2, "val')
    for path in (job.run.status_file, job.run.summary_file):
        path.write_text(path.read_text()[:20])
    torn = nblaunch.attach(job.id)
    until(lambda: torn.state == "lost")
    assert torn.logs(rank=0) == "hello\n"
    assert torn.metrics()["loss"].to_dict() == {1: 2.0}
    assert torn.summary().series[0].last == 2.0
    job.run.manifest_file.write_text("{")
    with pytest.raises(nblaunch.LaunchError, match="damaged"):
        nblaunch.attach(job.id)


def test_a_job_is_running_as_soon_as_a_rank_has_started():
    generated = Generated()
    generated.status(state="starting")
    assert generated.job.state == "running"
    generated.end("stopped")
