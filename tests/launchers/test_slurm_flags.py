"""The flags that nblaunch gives to sbatch and srun. No Slurm runs."""

import os
import subprocess
from math import inf

import pytest

from nblaunch import OptionError
from nblaunch.launchers import slurm
from tests.support import write


def added_gpu_flags(text):
    request = slurm.read_request(text)
    ours = slurm.flags(request, "job", 2, 4)[: -len(request.words)]
    return [flag for flag in ours if "gpu" in flag]


@pytest.mark.parametrize(
    ("text", "each"),
    [
        ("--gpus h100:8", "h100:4"),
        ("--gpus=h100:8", "h100:4"),
        ("-G h100:8", "h100:4"),
        ("-Gh100:8", "h100:4"),
        ("-G 3090:8", "3090:4"),
        ("-G a100_1g.5gb=8", "a100_1g.5gb:4"),
        ("-G a100:6,v100:2", "a100:3,v100:1"),
        ("-G 8 --gres gpu-mem:9", "4"),
    ],
)
def test_gpus_are_spread_over_the_nodes_with_their_type(text, each):
    assert added_gpu_flags(text) == [f"--gpus-per-node={each}"]


@pytest.mark.parametrize(
    "text",
    [
        "--gres=gpu:h100:4",
        "--gres nvme:1,gres/gpu:h100:3,gpu",
        "--gpus-per-node h100:4",
        "--gpus-per-n h100:4",
        "--gpus-per-task=h100:4",
        "--tres-per-task=gres/gpu:h100=4",
        "--tres-per-task=cpu=9,gres/gpu:4",
        "--gpus-per-socket=h100:2 --sockets-per-node=2",
    ],
)
def test_gpus_for_each_node_are_counted_and_nothing_is_added(text):
    assert slurm.read_request(text).gpus_per_node == 4
    assert added_gpu_flags(text) == added_gpu_flags(f"{text} -G h100:8") == []


def test_cpus_in_tres_per_task_are_not_asked_for_twice():
    flags = slurm.flags(slurm.read_request("--tres-per-task=gres/gpu=4,cpu=9"), "job", 1, 4)
    assert "--cpus-per-task=4" not in flags


@pytest.mark.parametrize(
    ("text", "words"),
    [("-G a100:3,v100:1", "a100:3 does not divide"), ("--gpu 2", "ambiguous"), ("--out x", "logs")],
)
def test_what_sbatch_would_take_wrongly_is_refused(text, words):
    with pytest.raises(OptionError, match=words):
        added_gpu_flags(text)


def test_srun_does_not_see_one_tasks_share_and_the_program_does(folder):
    write("srun", "#!/bin/sh\nexec env").chmod(0o755)
    share = {
        "SLURM_CPUS_PER_TASK": "4",
        "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1",
        "SLURM_TRES_BIND": "gres/gpu:per_task:1",
        "SLURM_GPUS_PER_TASK": "1",
        "SLURM_MEM_PER_CPU": "100",
    }
    env = {**share, "SLURM_JOB_ID": "7", "PATH": f"{folder}:{os.defpath}"}
    lines = subprocess.check_output(["bash", "-c", slurm.srun_script(2, ["x"])], env=env, text=True)
    seen = dict(line.split("=", 1) for line in lines.splitlines())
    assert [name for name in seen if name.startswith("SLURM_")] == ["SLURM_JOB_ID"]
    slurm.restore_hidden(seen)
    assert env.items() <= seen.items() and not any("NBLAUNCH" in name for name in seen)
    assert slurm.outside_allocation(env).keys() == {"PATH"}


def test_a_step_asks_for_the_gpus_and_other_gres_that_its_job_has():
    details = """JobId=7 JobName=Nodes=x
   JOB_GRES=gpu:h100:12,nvme:2
     Nodes=a[1-2] CPU_IDs=0-31 Mem=0 GRES=gpu:h100:4(IDX:0,2-4),nvme:1(CNT:1)
     Nodes=b CPU_IDs=0-7,9 Mem=0 GRES=gpu:h100:2(IDX:0-1),gpu:a100:3(IDX:2-4)
     Nodes=c CPU_IDs=0 Mem=0 GRES=
   TresPerNode=gres/nvme:1,gres/gpu:h100:2
"""
    assert slurm.allocated_gpus(details) == [4, 5, 0]
    assert slurm.gres_flag(details, 4) == "--gres=gpu:4,nvme:1"


@pytest.mark.parametrize(
    ("flags", "seconds"), [("", None), ("--signal=USR1", 60), ("--signal B:TERM@90", 90)]
)
def test_the_time_of_a_signal_is_read(flags, seconds):
    assert slurm.read_request(flags).signal_time == seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2:03", 123), ("1:00:01", 3601), ("2-00:00:00", 172800), ("INVALID", 0), ("UNLIMITED", inf)],
)
def test_squeues_durations_are_read(text, seconds):
    assert slurm.parse_duration(text) == seconds
