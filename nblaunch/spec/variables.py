"""The environment variables by which a job's processes find each other, and those users set."""

from collections.abc import Mapping

from nblaunch.errors import OptionError
from nblaunch.spec.values import DURATION

RUN = "NBLAUNCH_RUN"  # the run folder; every process of a job has it
LAUNCH = "NBLAUNCH_LAUNCH"  # set below a launcher: which of the job's launcher calls it is, from 0
NODE = "NBLAUNCH_NODE"  # which node's files to write; 0 unless nblaunch started several nodes
RANK = "NBLAUNCH_RANK"  # set in a rank, so that its own children are not taken for ranks
FIRST_ATTEMPT = "NBLAUNCH_FIRST_ATTEMPT"  # after a requeue: the attempts of earlier allocations
LIBRARIES = "NBLAUNCH_LIBRARIES"  # where a Python without nblaunch finds what a rank imports
TRAINER_OUTPUT = "NBLAUNCH_TRAINER_OUTPUT"  # where a restarted Trainer script finds checkpoints
RUNTIME_DIR = "NBLAUNCH_RUNTIME_DIR"  # below a bash script: how its calls find the job
HOLD = "NBLAUNCH_HOLD"  # the script waits at its launcher call, while this ProcessId is alive
NEEDS_LAUNCHER = "NBLAUNCH_NEEDS_LAUNCHER"  # the job has options that only a launcher call takes
TRAINING_CLI = "NBLAUNCH_TRAINING_CLI"  # below a program that was made to call a launcher: its name
RELAY = "NBLAUNCH_RELAY"  # where a rank gets its stdout and stderr, if a script redirects them
TRIAL = "NBLAUNCH_TRIAL"  # the job is a trial of `--batch-size auto`, and ends after a few steps
COLD_BECAUSE = "NBLAUNCH_COLD_BECAUSE"  # why a warm launcher has started this rank cold
CONFIG = "NBLAUNCH_CONFIG"  # the RankConfig, as JSON

SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"  # from torchrun's SIGTERM to its SIGKILL
MARKS_A_RANK = ("RANK", "LOCAL_RANK", "ACCELERATE_DYNAMO_BACKEND")  # a launcher sets one of them
VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # the first that is set selects GPUs

SILENCE = "NBLAUNCH_SILENCE"  # how long a job may be silent before its stacks are compared
WARM_IDLE = "NBLAUNCH_WARM_IDLE"  # how long the forkserver waits for a launch; 0 for none
HOST_TIMEOUT = "NBLAUNCH_HOST_PATIENCE"  # how long an ssh host may be out of reach
SAVE_TIMEOUT = "NBLAUNCH_SAVE_TIMEOUT"  # how long ranks may take to save, after --time-limit
DEFAULT_SECONDS = {SILENCE: 120.0, WARM_IDLE: 1800.0, HOST_TIMEOUT: 60.0, SAVE_TIMEOUT: 600.0}


def check_timeouts(environ: Mapping[str, str]) -> None:
    """Those that a supervisor reads are refused at the launch, where the user sees it."""
    for name in (SILENCE, SAVE_TIMEOUT):
        seconds(environ, name)


def seconds(environ: Mapping[str, str], name: str) -> float:
    try:
        return float(DURATION.read(environ.get(name) or DEFAULT_SECONDS[name]))
    except ValueError:
        raise OptionError(f"{name} takes {DURATION.expects}, not {environ[name]!r}.") from None
