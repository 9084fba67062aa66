"""The option table. The magics, the CLI, `launch()`, the panel and the reference all read it."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.spec import values as v
from nblaunch.spec.schedules import SCHEDULES
from nblaunch.spec.sizes import SIZE
from nblaunch.spec.values import ValueType, Warmup, choice

WHERE, BATCH, RATE, LAYOUT = "Where", "Batch", "Learning rate", "Parallelism"
OWN, JOB, MAGICS, CLI = "Your own", "Job", "Magics only", "CLI only"
SECTIONS = (WHERE, BATCH, RATE, LAYOUT, OWN, JOB, MAGICS, CLI)

ENGINE = choice("torchrun", "accelerate")
SCHEDULE = choice(*SCHEDULES)
STRATEGY = choice("ddp", "fsdp", "zero1", "zero2", "zero3", aliases={"fsdp2": "fsdp"})
PRECISION = choice("fp32", "bf16", "fp16", aliases={"no": "fp32"})

AUTO = "auto"

_ALTERNATIVES = ({"nproc", "num_processes"}, {"steps", "tokens"})  # two ways to say one thing
# Two of these give the third. Batch size is unset last, since it is what has to fit in memory.
_UNSET_ORDER = ("grad_accum", "global_batch_size", "batch_size")


@dataclass(frozen=True)
class Option:
    """One row of the table."""

    name: str
    section: str
    kind: ValueType
    help: str
    flags: tuple[str, ...]  # the first is the one that we write
    takes_auto: bool = False  # besides the values of its kind

    @property
    def flag(self) -> str:
        return self.flags[0]

    def read(self, value: Any) -> Any:
        """Parses text or a Python value into the option's stored form."""
        if self.takes_auto and str(value).strip().lower() == AUTO:
            return AUTO
        try:
            return self.kind.read(value)
        except OptionError:
            raise
        except (ValueError, TypeError, AttributeError) as error:
            near = nearest(str(value), self.kind.choices)
            hint = f" Did you mean {near}?" if near else ""
            hint = f" The cause: {error}." if isinstance(error, v.Malformed) else hint
            given = "that" if self.kind.is_secret else repr(value)
            expects = f"{self.kind.expects}{', or auto' if self.takes_auto else ''}"
            raise OptionError(f"{self.flag} takes {expects}, not {given}.{hint}") from None

    def write(self, value: Any) -> str:
        """The text that `read` reads as this value."""
        return AUTO if self.takes_auto and value == AUTO else self.kind.write(value)


def _row(section: str, kind: ValueType, help: str, flags: str = "", auto: bool = False) -> Any:
    """Declares a field as a row of the table. Its flag is its name, unless `flags` is given."""
    metadata = {"option": Option("", section, kind, help, tuple(flags.split()), auto)}
    if kind in (v.VARIABLES, v.PARAMS):
        return field(default_factory=dict, metadata=metadata)
    default = False if kind is v.SWITCH else () if kind.repeats else None
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Training:
    """The batch, learning rate and parallelism numbers. None means not set, or not known."""

    batch_size: int | None = _row(
        BATCH,
        v.COUNT,
        "Samples on each device in one forward pass, or auto: the most that fit.",
        auto=True,
    )
    grad_accum: int | None = _row(
        BATCH,
        v.COUNT,
        "Forward passes for each optimizer step.",
        "--grad-accum --gradient-accumulation-steps",
    )
    global_batch_size: int | None = _row(
        BATCH, v.COUNT, "Samples in one optimizer step: batch size × accumulation × dp."
    )
    lr: float | None = _row(RATE, v.RATE, "Peak learning rate.")
    min_lr: float | None = _row(RATE, v.RATE, "The floor that the schedule decays to.")
    schedule: str | None = _row(RATE, SCHEDULE, "Shape of the learning rate after the warm-up.")
    warmup: Warmup | None = _row(RATE, v.WARMUP, "Warm-up: 100 (steps), 10% or 0.1, or 1B-tokens.")
    steps: int | None = _row(RATE, v.COUNT, "Length of the run in optimizer steps.")
    epochs: int | float | None = _row(RATE, v.POSITIVE, "Length of the run in epochs.")
    tokens: int | None = _row(RATE, v.COUNT, "Length of the run in tokens, such as 100B.")
    seq_len: int | None = _row(RATE, v.COUNT, "Tokens in one sample.")
    strategy: str | None = _row(LAYOUT, STRATEGY, "How data-parallel ranks share the model.")
    tp: int | None = _row(LAYOUT, v.COUNT, "Tensor-parallel size.")
    pp: int | None = _row(LAYOUT, v.COUNT, "Pipeline-parallel size.")
    cp: int | None = _row(LAYOUT, v.COUNT, "Context-parallel size.")
    ep: int | None = _row(LAYOUT, v.COUNT, "Expert-parallel size.")
    precision: str | None = _row(
        LAYOUT, PRECISION, "Number format of the forward pass.", "--precision --mixed-precision"
    )

    def numbers(self) -> dict[str, Any]:
        """Returns the batch, learning rate and parallelism options that are set, by name."""
        return {name: value for name in TRAINING if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class Options(Training):
    """All that the user chose about a job."""

    nproc: int | None = _row(
        WHERE,
        v.RANKS,
        "Ranks on each node. Default: every visible GPU, else 1.",
        "-n --nproc --nproc-per-node",
    )
    num_processes: int | None = _row(WHERE, v.RANKS, "Ranks on all nodes together, in place of -n.")
    devices: str | tuple[int, ...] | None = _row(
        WHERE, v.DEVICES, "Which of the visible GPUs to use (0,1), or cpu.", "--devices --gpu-ids"
    )
    device_memory: int | None = _row(
        WHERE, SIZE, "The memory of one device, such as 80GB. Default: that of the GPU."
    )
    share_devices: bool = _row(WHERE, v.SWITCH, "Do not queue for GPUs that other jobs hold.")
    engine: str | None = _row(WHERE, ENGINE, "The launcher. Default: torchrun.")
    config_file: str | None = _row(WHERE, v.PATH, "An Accelerate YAML or a DeepSpeed JSON file.")
    nnodes: int | str | None = _row(
        WHERE, v.NODES, "Number of nodes, or an elastic range (1:4).", "--nnodes --num-machines"
    )
    node_rank: int | None = _row(
        WHERE,
        v.INDEX,
        "This node's number, for nodes started by hand.",
        "--node-rank --machine-rank",
    )
    master_addr: str | None = _row(
        WHERE, v.TEXT, "Address of node 0.", "--master-addr --main-process-ip"
    )
    master_port: int | None = _row(
        WHERE, v.PORT, "Port on node 0. Default: a free one.", "--master-port --main-process-port"
    )
    hosts: tuple[str, ...] | None = _row(
        WHERE, v.HOSTS, "Run over ssh on a,b, or a hostfile's hosts."
    )
    slurm: bool = _row(WHERE, v.SWITCH, "Run through Slurm.")
    sbatch: str | None = _row(WHERE, v.TEXT, "Flags for sbatch, in quotes.")
    requeue: bool = _row(
        WHERE, v.SWITCH, "Go on in a new Slurm allocation when Slurm ends this one."
    )
    env: dict[str, str] = _row(WHERE, v.VARIABLES, "An environment variable. May be repeated.")
    cwd: str | None = _row(WHERE, v.PATH, "The job's working folder. Default: the current one.")
    python: str | None = _row(WHERE, v.PATH, "The Python that runs the job. Default: this one.")
    params: dict[str, Any] = _row(
        OWN, v.PARAMS, "A value of your own, for cfg.params. May be repeated.", "--set"
    )
    name: str | None = _row(JOB, v.TEXT, "A name to find the job by.")
    wait: bool = _row(JOB, v.SWITCH, "Block until the job ends, and raise if it did not succeed.")
    panel: bool = _row(JOB, v.SWITCH, "Show the panel, and launch from there.")
    dry_run: bool = _row(JOB, v.SWITCH, "Show the plan, and start no rank.")
    estimate: bool = _row(JOB, v.SWITCH, "Show a rank's estimated memory, and start no job.")
    no_check: bool = _row(JOB, v.SWITCH, "Launch even though the plan has errors.")
    cold: bool = _row(JOB, v.SWITCH, "Start from a new interpreter, not from the forkserver.")
    no_hooks: bool = _row(JOB, v.SWITCH, "Neither apply nor observe anything inside the ranks.")
    no_log_parsing: bool = _row(
        JOB, v.SWITCH, "Read no metrics from printed text, except by --metric."
    )
    metric: tuple[str, ...] = _row(
        JOB, v.PATTERNS, "Read each named group in the output as a metric. May be repeated."
    )
    output_dir: str | None = _row(JOB, v.PATH, "Where checkpoints go. It is never deleted.")
    resume: bool = _row(JOB, v.SWITCH, "Go on from the last checkpoint in the output folder.")
    max_restarts: int | None = _row(JOB, v.INDEX, "Restart the ranks this many times on failure.")
    time_limit: float | None = _row(JOB, v.DURATION, "End the job after this long, queue aside.")
    hang_timeout: float | None = _row(
        JOB, v.DURATION, "Fail, or restart under --max-restarts, after this long with no progress."
    )
    notify: tuple[str, ...] = _row(
        JOB, v.URLS, "Send word of the job's end, a hang or a NaN loss. May be repeated."
    )
    stop_grace: float | None = _row(
        JOB, v.DURATION, "Time between SIGTERM and SIGKILL on Stop. Default: 5 s."
    )
    group: str | None = _row(JOB, v.TEXT, "Keep the ranks alive for later cells of this group.")
    debug_rank: int | None = _row(JOB, v.INDEX, "Make this rank wait for a debugpy client.")

    # torchrun's or Accelerate's own flags that have no row here, as typed and in order.
    launcher_flags: tuple[str, ...] = ()
    # `--batch-size auto`. `batch_size` is None until a launch has found the number.
    auto_batch_size: bool = False

    def updated(self, changes: Mapping[str, Any]) -> Options:
        """Returns a copy with these options set. None unsets one; `env` and `params` merge."""
        read: dict[str, Any] = {}
        for name, value in changes.items():
            option = find(name, OPTIONS.values())
            if value is None:
                value = getattr(_UNSET, option.name)
            elif isinstance(value := option.read(value), dict):
                value = {**getattr(self, option.name), **value}
            read[option.name] = value
        if "batch_size" in read:
            read["auto_batch_size"] = is_auto = read["batch_size"] == AUTO
            read["batch_size"] = None if is_auto else read["batch_size"]
        return replace(self, **read)

    def changed(self, changes: Mapping[str, Any]) -> Options:
        """As `updated`, but older options that contradict the changes are unset."""
        options, new = self.updated(changes), _UNSET.updated(changes).chosen().keys()
        stale = [name for pair in _ALTERNATIVES if pair & new for name in pair - new]
        if options.chosen().keys() >= {*_UNSET_ORDER} and new & {*_UNSET_ORDER, "nproc"}:
            stale += [name for name in _UNSET_ORDER if name not in new][:1]
        return options.updated(dict.fromkeys(stale))

    def chosen(self) -> dict[str, Any]:
        """Returns the options that are set, by name, in the table's order."""
        values = vars(self) | ({"batch_size": AUTO} if self.auto_batch_size else {})
        return {name: values[name] for name in OPTIONS if values[name] != getattr(_UNSET, name)}


@dataclass(frozen=True, kw_only=True)
class FrontendOptions:
    """Options of one front end, which are not part of the job."""

    variable: str | None = _row(MAGICS, v.TEXT, "Store the job (or plan, or panel) here.", "--as")
    shell: bool = _row(MAGICS, v.SWITCH, "The cell is a bash script.")
    detach: bool = _row(CLI, v.SWITCH, "Print the job's id and return, without following it.")
    json: bool = _row(CLI, v.SWITCH, "Print one JSON object: the plan, the estimate or the job.")


def _build_table(record: type[Options] | type[FrontendOptions]) -> dict[str, Option]:
    options = [
        replace(option, name=row.name, flags=option.flags or ("--" + row.name.replace("_", "-"),))
        for row in fields(record)
        if (option := row.metadata.get("option"))
    ]
    options.sort(key=lambda option: SECTIONS.index(option.section))
    return {option.name: option for option in options}


PARALLEL_SIZES = ("tp", "pp", "cp", "ep")
TRAINING = tuple(row.name for row in fields(Training))
OPTIONS = _build_table(Options)
FRONTEND_OPTIONS = _build_table(FrontendOptions)
_UNSET = Options()


def table_for(frontend: str) -> list[Option]:
    """Returns the options that a front end (MAGICS or CLI) takes."""
    return [*OPTIONS.values(), *(o for o in FRONTEND_OPTIONS.values() if o.section == frontend)]


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that was most likely meant, or None if none is close."""
    known = list(known)
    close = difflib.get_close_matches(word, known, n=1) or [k for k in known if word in k]
    return close[0] if close else None


def lookup(word: str, table: Iterable[Option]) -> Option | None:
    """Returns the option with this flag or Python name, spelled with `-` or `_`."""
    name = _normalize_flag(word)
    for option in table:
        if name in map(_normalize_flag, option.flags) or word == option.name:
            return option
    return None


def find(word: str, table: Collection[Option]) -> Option:
    """Like `lookup`, but raises OptionError for an unknown word, and suggests the nearest."""
    if option := lookup(word, table):
        return option
    if word.startswith("-"):
        names = {_normalize_flag(flag): flag for option in table for flag in option.flags}
    else:
        names = {option.name: option.name for option in table}
    near = nearest(_normalize_flag(word), names)
    hint = f"Did you mean {names[near]}?" if near else "%%launch? lists the options."
    raise OptionError(f"Unknown option {word}. {hint}")


def _normalize_flag(word: str) -> str:
    return word.lstrip("-").replace("-", "_")


def describe(table: Iterable[Option]) -> str:
    """Formats the table as help text."""
    lines = []
    for section, options in itertools.groupby(table, lambda option: option.section):
        lines.append(f"{section}:")
        for option in options:
            value = "|".join(option.kind.choices) or option.kind.metavar
            usage = f"  {', '.join(option.flags)} {value}".rstrip()
            lines.append(f"{usage:<26}" if len(usage) < 26 else f"{usage}\n{'':<26}")
            lines[-1] += option.help
    return "\n".join(lines)
