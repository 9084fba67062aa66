"""The environment variables by which a job's processes find each other, and those users set."""

from collections.abc import Mapping

from nblaunch.errors import OptionError
from nblaunch.spec.values import DURATION

RUN = "NBLAUNCH_RUN"  # the run folder; every process of a job has it
LAUNCH = "NBLAUNCH_LAUNCH"  # set below a launcher: which of the job's launcher calls it is, from 0
NODE = "NBLAUNCH_NODE"  # which node's files to write; 0 unless nblaunch started several nodes
RANK = "NBLAUNCH_RANK"  # set in a rank, so that its own children are not taken for ranks
LIBRARIES = "NBLAUNCH_LIBRARIES"  # where a Python without nblaunch finds what a rank imports
TRAINER_OUTPUT = "NBLAUNCH_TRAINER_OUTPUT"  # where a restarted Trainer script finds checkpoints
STAGE = "NBLAUNCH_STAGE"  # set below a bash script: the folder by which its calls find the job
HOLD = "NBLAUNCH_HOLD"  # the script waits at its launcher call, for --panel or --dry-run
RELAY = "NBLAUNCH_RELAY"  # where a rank gets its stdout and stderr, if a script redirects them

# What `config()` returns, as JSON: the plan's training numbers that are set, and `params`,
# `device` ("cpu" or "cuda"), `output_dir`, `resume`, `debug_rank` and `deepspeed` (a JSON file).
CONFIG = "NBLAUNCH_CONFIG"

SILENCE = "NBLAUNCH_SILENCE"  # how long a job may be silent before its stacks are compared
WARM_IDLE = "NBLAUNCH_WARM_IDLE"  # how long the warm helper waits for a launch; 0 for no helper
HOST_PATIENCE = "NBLAUNCH_HOST_PATIENCE"  # how long an ssh host may be out of reach
DEFAULT_SECONDS = {SILENCE: 120.0, WARM_IDLE: 1800.0, HOST_PATIENCE: 60.0}


def seconds(environ: Mapping[str, str], name: str) -> float:
    try:
        return float(DURATION.read(environ.get(name) or DEFAULT_SECONDS[name]))
    except ValueError:
        raise OptionError(f"{name} takes {DURATION.expects}, not {environ[name]!r}.") from None
