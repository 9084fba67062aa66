"""A real Slurm with two nodes, which share the tests' files as a cluster shares its homes."""

import contextlib
import os
import subprocess

import pytest

from tests.backends.clusters.machines import Network, program, require
from tests.support import until

NODES = ("cedar", "elm")
CLIENTS = ("sbatch", "srun", "salloc", "squeue", "scancel", "scontrol", "sacct", "sinfo")
_CONFIG = """\
ClusterName=tests
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MessageTimeout=60
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster(Network):
    def __init__(self, folder):
        super().__init__(folder, NODES)
        self.config = folder / "slurm.conf"
        nodes = (f"NodeName={n} NodeAddr={self.addresses[n]} CPUs=4 Gres=gpu:h100:2" for n in NODES)
        text = _CONFIG.format(folder=folder, head=self.head.address, nodes="\n".join(nodes))
        self.config.write_text(text)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        gpus = (f"Name=gpu Type=h100 File=/dev/{name}\n" for name in ("zero", "full"))
        (folder / "gres.conf").write_text("".join(gpus))
        subprocess.run([program("mungekey"), "--keyfile", folder / "key"], check=True)
        own = [f"--{name}-file=/run/munge.{name}" for name in ("pid", "seed")]
        munge = f"--key-file={folder}/key", f"--socket={folder}/munge", *own
        self.head.serve("munged", "--foreground", "--force", *munge, log=folder / "munged.log")
        until((folder / "munge").exists)
        env = {"SLURM_CONF": str(self.config)}
        self.head.serve("slurmctld", "-D", log=folder / "slurmctld.log", env=env)
        for name in NODES:
            self.boot(name).serve("slurmd", "-D", log=folder / f"{name}.log", env=env)
        for name in CLIENTS:
            self.lend(name)
        self.await_idle()

    def ask(self, *words):
        command = [self.folder / "bin" / words[0], *words[1:]]
        env = {"SLURM_CONF": str(self.config)}
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

    def await_idle(self):
        until(lambda: self.ask("sinfo", "-h", "-p", "main", "-o", "%T %D") == "idle 2")

    def state(self, job):
        return self.ask("squeue", "-h", "-t", "all", "-o", "%T", "-j", job.status().slurm_job)

    def preempt(self):
        """Every job, by an urgent one that ends at once."""
        whole = ("--nodes=2", "--exclusive", "--output=/dev/null")
        self.ask("sbatch", "--partition=urgent", *whole, "--wrap=true")

    def start_again(self, number, *changes):
        """Wait until the job is requeued, and spare it the two minutes that Slurm holds it for."""
        until(lambda: self.ask("squeue", "-h", "-o", "%T", "-j", number) == "PENDING")
        self.ask("scontrol", "update", f"job={number}", *changes, "StartTime=now")

    def processes(self):
        return [process for node in self.machines.values() for process in node.processes()]


@contextlib.contextmanager
def running_cluster(folder):
    """Meanwhile, this process's Slurm commands go to that cluster."""
    require("slurmctld", "slurmd", "munged", "mungekey", *CLIENTS)
    with contextlib.closing(Cluster(folder)) as cluster, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("PATH", str(cluster.folder / "bin"), prepend=os.pathsep)
        patch.setenv("SLURM_CONF", str(cluster.config))
        yield cluster
