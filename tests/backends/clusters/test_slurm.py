"""Jobs through a real Slurm."""

import os
import shlex
import subprocess
import sys
import time

import pytest

import nblaunch
from tests.backends.clusters.slurmd import NODES
from tests.backends.clusters.training import (
    FAILING,
    SECRET,
    WAITING,
    assert_options_reach_a_plain_script,
    supervisor_of,
    train,
)
from tests.kernels import Kernel
from tests.speed import assert_a_slow_loader_is_found_and_profiled
from tests.support import printed, until, write

pytestmark = pytest.mark.usefixtures("cluster")


def waiting_job(sbatch="--nodes 2"):
    job = nblaunch.launch(write("wait.sh", WAITING), slurm=True, sbatch=sbatch)
    printed(job, "waiting", times=2)
    return job


def test_a_cell_has_the_losses_of_one_machine_and_outlives_its_kernel(cluster, folder, losses):
    with Kernel(folder) as kernel:
        train(kernel, f'--slurm --sbatch="--partition main -N 2" --env HF_TOKEN={SECRET}')
        kernel.restart(now=True)
    job = nblaunch.attach("cell").check()
    assert list(job.metrics()["loss"].dropna()) == pytest.approx(losses, rel=1e-6)
    assert [result["host"] for result in job.results()] == list(NODES)
    assert job.result(1)["environ"]["HF_TOKEN"] == SECRET
    assert "NBLAUNCH_ORDER" not in job.result(1)["environ"]
    assert cluster.state(job) == "COMPLETED"
    saved = [file.read_text() for file in (*job.dir.rglob("*.json"), job.dir / "job.sbatch")]
    assert not any(SECRET in text for text in (*saved, *cluster.calls()))


def test_a_slow_loader_on_another_node_is_found_and_profiled():
    assert_a_slow_loader_is_found_and_profiled(slurm=True, sbatch="--nodes 2")


def test_options_reach_a_plain_script_and_its_ranks_are_observed():
    assert_options_reach_a_plain_script(slurm=True, sbatch="--nodes 2")


def test_the_nodes_plan_and_run_the_files_of_the_launch(cluster):
    script = write("train.py", "print('as recorded')")
    job = nblaunch.launch("train.py", slurm=True, sbatch="--nodes 2")
    script.unlink()
    assert [job.wait().logs(rank) for rank in (0, 1)] == ["as recorded\n"] * 2


def test_users_text_stays_text(cluster, folder, monkeypatch):
    text = "$(touch ran); `touch ran` 'x' %j"
    monkeypatch.setenv("NBLAUNCH_HOME", str(folder / "a %j b"))
    script = write("say.sh", 'echo "$1 on $NODE_RANK of $NNODES"')
    flags = f'--comment "{text}"'
    job = nblaunch.launch(script, [text], slurm=True, sbatch=flags, nnodes=2, name=text).check()
    assert f"{text} on 1 of 2" in job.logs()
    asked = cluster.ask("squeue", "-h", "-t", "all", "-o", "%j|%k", "-j", job.status().slurm_job)
    assert asked == f"{text}|{text}"
    assert not list(folder.rglob("ran"))


def test_a_rank_that_fails_is_named_and_ends_the_other_node(cluster):
    job = nblaunch.launch(write("fail.py", FAILING), slurm=True, nnodes=2).wait(300)
    assert (job.failure.rank, job.failure.host) == (1, "elm")
    assert "bad shard" in job.failure.message
    assert cluster.state(job) == "FAILED"


def test_a_queued_job_says_why_is_asked_about_gently_and_stops_by_scancel(cluster):
    earlier = len(cluster.calls())
    first = waiting_job("--nodes 2 --exclusive")
    job = nblaunch.launch("wait.sh", slurm=True, time_limit=1)
    until(lambda: "(Resources)" in job.status().detail)
    assert job.state == "queued"
    for each in (job, first):
        each.stop()
        assert (each.state, cluster.state(each)) == ("stopped", "CANCELLED")
    assert 0 < sum("--user" in call for call in cluster.calls()[earlier:]) < 30


def test_one_squeue_call_serves_all_jobs(cluster):
    script, earlier, began = write("wait.sh", WAITING), len(cluster.calls()), time.monotonic()
    jobs = [nblaunch.launch(script, slurm=True, sbatch="--hold") for _ in range(8)]
    until(lambda: all("(JobHeldUser)" in job.status().detail for job in jobs))
    cluster.ask("scancel", "--me")
    assert {job.wait().state for job in jobs} == {"stopped"}
    calls = [call for call in cluster.calls()[earlier:] if call.startswith("squeue")]
    assert all("--user" in call for call in calls)
    assert len(calls) <= time.monotonic() - began + 1


def test_stop_gives_each_node_one_sigterm_and_its_grace(cluster):
    saving = """
        save() { echo saving; SECONDS=0; until ((SECONDS > 1)); do sleep 1; done; echo saved; }
        trap 'save; exit' TERM
        echo waiting
        while true; do sleep 1; done
    """
    job = nblaunch.launch(write("save.sh", saving), slurm=True, nnodes=2, stop_grace=30)
    printed(job, "waiting", times=2)
    job.stop()
    assert (job.logs().count("saving"), job.logs().count("saved")) == (2, 2)


def test_stop_cancels_a_job_whose_supervisor_is_suspended(cluster):
    job = waiting_job()
    supervisor_of(job).suspend()
    job.stop()
    assert (job.state, cluster.state(job)) == ("stopped", "CANCELLED")


def test_a_job_that_someone_else_cancels_is_stopped(cluster):
    number = (job := waiting_job()).status().slurm_job
    cluster.ask("scancel", number)
    assert job.wait(120).state == "stopped"
    assert job.status().detail == f"Slurm job {number} was cancelled."


def test_slurms_time_limit_is_named(cluster):
    job = waiting_job("--nodes 2 --time 1")
    cluster.ask("scontrol", "update", f"job={job.status().slurm_job}", "EndTime=now+1")
    assert job.wait(240).failure.kind == "time-limit"


def test_a_preemption_is_named(cluster):
    job = waiting_job("--nodes 2 --exclusive")
    cluster.ask("sbatch", "-p", "urgent", "-o", "/dev/null", "--wrap", "true")
    assert job.wait(120).failure.kind == "preempted"


def test_a_failed_node_is_named(cluster):
    job = waiting_job()
    cluster.ask("scontrol", "update", "node=elm", "state=down", "reason=test")
    cluster.ask("scontrol", "update", "node=elm", "state=resume")
    assert job.wait(120).failure.kind == "node-failure"


def test_a_job_whose_supervisor_died_still_runs_and_can_be_stopped(cluster):
    job = waiting_job()
    until(lambda: job.state == "running")
    (supervisor := supervisor_of(job)).terminate()
    until(lambda: supervisor_of(job) != supervisor)
    assert nblaunch.attach(job.id).state == "running"
    job.stop()
    assert (job.state, cluster.state(job)) == ("stopped", "CANCELLED")


def test_a_job_that_ended_with_no_supervisor_is_judged_afterwards(cluster, folder):
    script = write("late.sh", "echo waiting; until [ -e go ]; do sleep 0.1; done; exit 3")
    job = nblaunch.launch(script, slurm=True)
    printed(job, "waiting")
    number = until(lambda: job.status().slurm_job)
    supervisor_of(job).kill()
    (folder / "go").touch()
    until(lambda: cluster.ask("squeue", "-h", "-t", "all", "-o", "%T", "-j", number) == "FAILED")
    assert (job.wait(60).state, job.status().exit_code) == ("failed", 3)


def test_an_allocation_is_used_and_outlives_stop(cluster):
    write("wait.sh", WAITING)
    write(
        "inside.py",
        """
        import os, time, nblaunch
        job = nblaunch.launch("wait.sh", slurm=True)
        while not job.ended and job.logs().count("waiting") < 2:
            time.sleep(0.1)
        job.stop()
        print(job.state, job.logs().count("waiting"), flush=True)
        os.system("squeue -h -o %T")
        """,
    )
    command = ["salloc", "--nodes=2", sys.executable, "inside.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["stopped", "2", "RUNNING"], done.stderr


SHARE = 'echo "gpus=$SLURM_GPUS_ON_NODE cpus=$SLURM_CPUS_ON_NODE asked=$SLURM_CPUS_PER_TASK."'


@pytest.mark.parametrize(
    ("flags", "share", "nodes"),
    [
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1 -c2", "gpus=2 cpus=4 asked=2.", 2),
        ("-N2 --gpus=h100:4 --cpus-per-gpu=2", "gpus=2 cpus=4 asked=.", 1),
        ("-N2 --gpus=3 -c4", "gpus=1 cpus=4 asked=4.", 2),
    ],
)
def test_a_step_gets_all_that_the_allocation_has_on_each_node(cluster, flags, share, nodes):
    write("share.sh", SHARE)
    program = f"""
        import os, nblaunch
        # Slurm 22.05 reads this one, where later versions read SLURM_CPUS_PER_TASK.
        os.environ["SRUN_CPUS_PER_TASK"] = "1"
        job = nblaunch.launch("share.sh", slurm=True, nnodes={nodes}).check()
        print(job.logs(), job.status().notes)
        """
    command = ["salloc", *flags.split(), sys.executable, write("inside.py", program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.count(share) == nodes, done.stdout + done.stderr
    assert ("have 1 to 2 GPUs" in done.stdout) == ("--gpus=3" in flags)


def test_gpus_of_a_type_are_spread_over_the_nodes(cluster):
    job = nblaunch.launch(write("share.sh", SHARE), slurm=True, sbatch="-N2 --gpus h100:4 -c3")
    assert job.check().logs().count("gpus=2 cpus=3 asked=3.") == 2


def test_the_exported_batch_file_repeats_the_job(cluster, folder):
    script = write("say.sh", 'echo "$1 on $NODE_RANK with ${#HF_TOKEN}"')
    text = """a "b" 'c' \\ $(touch ran) #d"""
    flags = f"-N 2 --comment {shlex.quote(text)}"
    job = nblaunch.launch(script, [text], slurm=True, sbatch=flags, env={"HF_TOKEN": SECRET})
    batch_file = job.check().export("an export") / "job.sbatch"
    assert SECRET not in batch_file.read_text()
    command = ["sbatch", "--wait", "--parsable", "--output=output", batch_file]
    number = subprocess.check_output(command, env={**os.environ, "HF_TOKEN": "1234"}, text=True)
    assert f"{text} on 1 with 4" in (folder / "output").read_text()
    assert cluster.ask("squeue", "-h", "-t", "all", "-o", "%k", "-j", number.strip()) == text


def test_gpus_that_torch_cannot_use_are_not_swapped_for_the_cpu(cluster):
    job = nblaunch.launch(
        write("never.py", ""), slurm=True, sbatch="--gres gpu:2", env="CUDA_VISIBLE_DEVICES="
    )
    assert (job.plan.nproc, job.plan.device) == (2, "cuda")
    assert "asks for GPUs, and torch finds none" in job.wait(120).failure.message


def test_sbatchs_refusal_is_shown(cluster):
    job = nblaunch.launch(write("never.py", ""), slurm=True, sbatch="--partition none").wait(60)
    assert "Invalid partition name" in job.failure.message


def test_a_run_folder_that_a_node_does_not_see_is_explained(cluster, folder, monkeypatch):
    monkeypatch.setenv("NBLAUNCH_HOME", str(private := folder / "private"))
    private.mkdir()
    cluster.machines["elm"].run(f"mount -t tmpfs none {private}")
    job = nblaunch.launch(write("wait.sh", WAITING), slurm=True, nnodes=2).wait(120)
    assert "Set NBLAUNCH_HOME" in job.failure.advice
    assert "elm does not see the run folder" in job.failure.traceback
