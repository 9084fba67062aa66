"""A batch file that the release queued runs today's code. Slurm's commands are stand-ins."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nblaunch
from tests.support import until, write

JOB_IDS = {"supervised": 41, "orphaned": 42}

SBATCH = """
    #!{python}
    import json, os, pathlib, sys
    job = pathlib.Path({queue!r}, str({job_ids}[sys.argv[sys.argv.index("--partition") + 1]]))
    script = pathlib.Path(sys.argv[-1]).read_text()
    request = dict(script=script, environ=dict(os.environ), supervisor=os.getppid())
    job.with_suffix(".json").write_text(json.dumps(request))
    job.write_text("PENDING Priority")
    print(job.name)
"""
SQUEUE = """
    #!/bin/sh
    cd "{queue}"
    for job; do :; done
    case $job in
        --format=*) for job in 41 42; do echo "$job $(cat $job)" | tr " " "|"; done ;;
        *) cat "$job" ;;
    esac
"""
SCANCEL = """
    #!/bin/sh
    echo CANCELLED None >"{queue}/$1"
"""
SRUN = """
    #!/bin/sh
    while [ "${{1#--}}" != "$1" ]; do shift; done
    SLURM_JOB_ID=41 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_NODELIST=localhost exec "$@"
"""


@pytest.fixture(scope="module")
def queue(release, cluster_clients, tmp_path_factory):
    """A folder with each queued job's state and request. The code that queued them is gone."""
    queue = tmp_path_factory.mktemp("queue")
    stand_ins = {"sbatch": SBATCH, "squeue": SQUEUE, "scancel": SCANCEL, "srun": SRUN}
    for name, text in stand_ins.items():
        script = text.format(python=sys.executable, queue=str(queue), job_ids=JOB_IDS)
        write(cluster_clients / name, script)
    release.run_notebook("slurm_jobs.ipy", NBLAUNCH_WARM_IDLE="0")

    def submitted():
        statuses = release.home.glob("runs/*/status.json")
        return {json.loads(path.read_text())["slurm_job"] for path in statuses}

    until(lambda: submitted() == {"41", "42"})
    release.uninstall()
    return queue


@pytest.mark.parametrize("name", JOB_IDS)
def test_a_job_that_the_release_queued_runs_to_success(
    queue, release, monkeypatch, text_view, name
):
    """The released supervisor follows one job. The other's has died, so today's code adopts it."""
    release.enter(monkeypatch)
    state = queue / str(JOB_IDS[name])
    request = json.loads(state.with_suffix(".json").read_text())
    environ = request["environ"]
    assert "-m nblaunch.supervisor.slurm.task" in request["script"] and environ["NBLAUNCH_ORDER"]
    assert Path(environ["PYTHONPATH"].split(":")[0]) == release.package / "rank/hook"
    if name == "orphaned":
        supervisor = psutil.Process(request["supervisor"])
        supervisor.kill()
        until(lambda: not supervisor.is_running() or supervisor.status() == psutil.STATUS_ZOMBIE)
    job = nblaunch.attach(name)
    assert job.state == "queued"
    assert f"Slurm job {JOB_IDS[name]}" in text_view(job)

    subprocess.run(["bash", "-c", request["script"]], cwd=job.dir, env=environ, check=True)
    state.write_text("COMPLETED None")

    assert job.results() == [
        {
            "word": name,
            "ranks": [rank, 2],
            "options": [0.5, 8, "two"],
            "folder": str(release.work),
            "umask": 0o027,
        }
        for rank in (0, 1)
    ]
    assert job.logs(rank=1) == f"code {nblaunch.__path__[0]}\n"
    assert job.metrics().to_dict() == {"loss": {1: 0.5}}
    # Adoption would hide that the released supervisor crashed on what today's ranks write. It may
    # only miss a module, if its code was deleted while it was still importing.
    log = (job.dir / "supervisor.log").read_text()
    assert "Traceback" not in log or "ModuleNotFoundError" in log, log


def test_a_released_spec_keeps_its_slurm_options(queue, release, monkeypatch):
    release.enter(monkeypatch)

    line = nblaunch.attach("supervised").rerun(panel=True).line

    assert "--slurm" in line and "--partition supervised" in line
