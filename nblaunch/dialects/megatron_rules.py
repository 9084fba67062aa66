"""What Megatron would assert at start-up, found before it starts."""

from __future__ import annotations

from collections.abc import Iterator

from nblaunch.dialects.dialect import Context, count_of
from nblaunch.spec.arithmetic import divisors, multiples_near, warmup_steps
from nblaunch.spec.problems import Fix, Problem, count, either, error, use, warning
from nblaunch.spec.settings import Arguments
from nblaunch.spec.values import whole

UNITS = ("iters", "samples", "tokens")
FSDP = ("--use-torch-fsdp2", "--use-megatron-fsdp")
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
BLACKWELL = 10

_RETIRED = {
    "--batch-size": "--micro-batch-size",
    "--warmup": "--lr-warmup-fraction",
    "--model-parallel-size": "--tensor-model-parallel-size",
}
_EXCLUSIVE = (
    ("--train-iters", "--train-samples"),
    ("--train-iters", "--lr-decay-samples"),
    ("--train-iters", "--lr-warmup-samples"),
    ("--train-iters", "--rampup-batch-size"),
    ("--train-samples", "--lr-decay-iters"),
    ("--train-samples", "--lr-warmup-iters"),
    ("--lr-warmup-fraction", "--lr-warmup-iters"),
    ("--lr-warmup-fraction", "--lr-warmup-samples"),
    ("--global-batch-size", "--step-batch-size-schedule"),
    ("--use-torch-fsdp2", "--use-distributed-optimizer"),
    ("--use-torch-fsdp2", "--fp16"),
)
_UNEVEN_STAGES = (
    "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers",
    "--pipeline-model-parallel-layout",
)
_EXTRA_LAYERS = (
    "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split",
)


def per_step(global_batch: int | None, seq_len: int | None) -> dict[str, int]:
    """How many of each unit make one step; 0 where that is not known."""
    samples = global_batch or 0
    return {"iters": 1, "samples": samples, "tokens": samples * (seq_len or 0)}


def length(arguments: Arguments, stem: str) -> int | None:
    """A length such as `--train` or `--lr-decay` in steps, whatever its unit."""
    batch = count_of(arguments, "--global-batch-size")
    sizes = per_step(batch, count_of(arguments, "--seq-length"))
    given = {unit: count_of(arguments, f"{stem}-{unit}") for unit in UNITS}
    return min((n // sizes[unit] for unit, n in given.items() if n and sizes[unit]), default=None)


def rules(arguments: Arguments, context: Context) -> Iterator[Problem]:
    for rule in (_flags, _batch, _heads, _layers, _experts, _sequence, _decay, _connections):
        yield from rule(arguments, context)


def _nearest_divisor(what: str, number: int, axis: str, size: int) -> Problem:
    fits = divisors(number)
    near = [*[n for n in fits if n < size][-1:], *[n for n in fits if n > size][:1]]
    message = f"{what} do not divide by {axis} {size}. Use {axis} {either(*near)}."
    return error(message, axis, *(Fix(f"Use {axis} {n}", {axis: n}) for n in near))


def _flags(a: Arguments, context: Context) -> Iterator[Problem]:
    for old, new in _RETIRED.items():
        if a.find(old):
            yield error(f"Megatron no longer takes {old}. Use {new}.")
    for one, other in _EXCLUSIVE:
        if a.on(one) and a.on(other):
            yield error(f"Megatron does not take {one} together with {other}. Keep one of them.")
    for axis in ("pp", "ep"):
        if a.on(FSDP[0]) and (getattr(context.training, axis) or 1) > 1:
            yield error(f"{FSDP[0]} needs {axis} 1.", axis, *use(axis, 1))


def _batch(a: Arguments, context: Context) -> Iterator[Problem]:
    if not a.find("--micro-batch-size"):  # a derived project may take it from a file of its own
        message = "Megatron needs --micro-batch-size. Give --batch-size."
        yield warning(message, "batch_size", *use("batch_size", 1))
    total = context.training.global_batch_size
    if total and a.find("--rampup-batch-size"):
        try:
            start, step, _ = (whole(word) for word in a.following("--rampup-batch-size", 3))
        except ValueError:
            yield error("--rampup-batch-size takes three counts: START STEP SAMPLES.")
            return
        if step and (total < start or (total - start) % step):
            near = [start + n for n in multiples_near(max(total - start, 0), step)]
            message = f"A ramp-up from {start} in steps of {step} never reaches {total}."
            fixes = use("global_batch_size", *near)
            yield error(f"{message} Use {either(*near)}.", "global_batch_size", *fixes)


def _heads(a: Arguments, context: Context) -> Iterator[Problem]:
    tp = context.training.tp or 1
    heads, hidden = count_of(a, "--num-attention-heads"), count_of(a, "--hidden-size")
    groups = count_of(a, "--num-query-groups") if a.on("--group-query-attention") else None
    if heads and heads % tp:
        yield _nearest_divisor(count(heads, "attention head"), heads, "tp", tp)
    elif groups and groups % tp and tp % groups:
        yield _nearest_divisor(count(groups, "query group"), groups, "tp", tp)
    if heads and hidden and hidden % heads and not a.find("--kv-channels"):
        near = either(*multiples_near(hidden, heads))
        yield error(f"--hidden-size {hidden} does not divide among {heads} heads. Use {near}.")


def _layers(a: Arguments, context: Context) -> Iterator[Problem]:
    pp = context.training.pp or 1
    virtual = count_of(a, "--num-layers-per-virtual-pipeline-stage")
    least = 3 if a.on("--no-overlap-p2p-communication") else 2
    if virtual and pp < least:
        yield error(f"Virtual pipeline stages need pp {least} or more.", "pp", *use("pp", least))
    if not (layers := count_of(a, "--num-layers")) or a.find(*_UNEVEN_STAGES):
        return
    layers += sum(map(a.on, _EXTRA_LAYERS))
    if layers % pp:
        yield _nearest_divisor(count(layers, "layer"), layers, "pp", pp)
    elif virtual and (layers // pp) % virtual:
        message = f"The {layers // pp} layers of a stage do not divide into virtual ones of"
        yield error(f"{message} {virtual}. Use {either(*divisors(layers // pp))} for each.", "pp")


def _experts(a: Arguments, context: Context) -> Iterator[Problem]:
    t = context.training
    tp, pp, ep, experts = t.tp or 1, t.pp or 1, t.ep or 1, count_of(a, "--num-experts")
    etp = count_of(a, "--expert-tensor-parallel-size") or tp
    if context.dp and context.world and context.world % (etp * ep * pp):
        layout = f"Expert tp {etp} × ep {ep} × pp {pp}"
        fits = [n for n in divisors(context.world) if context.world % (etp * n * pp) == 0]
        fixes = use("ep", *[n for n in fits if n < ep][-1:])
        message = f"{layout} does not divide {count(context.world, 'rank')}."
        yield error(f"{message} Use a multiple of {etp * ep * pp}, or a lower ep.", "ep", *fixes)
    if ep == 1:
        return
    if not experts:
        yield error(f"ep {ep} needs --num-experts. Add it, or use ep 1.", "ep", *use("ep", 1))
    elif experts % ep:
        yield _nearest_divisor(count(experts, "expert"), experts, "ep", ep)
    if t.precision == "fp16":
        message = "Megatron's expert parallelism does not run in fp16. Use bf16."
        yield error(message, "precision", *use("precision", "bf16"))
    if tp > 1 and not a.on("--sequence-parallel"):
        yield warning("Experts with tp above 1 need --sequence-parallel.", "ep")


def _sequence(a: Arguments, context: Context) -> Iterator[Problem]:
    t = context.training
    if t.cp and t.cp > 1 and t.seq_len and t.seq_len % (2 * t.cp):
        near = multiples_near(t.seq_len, 2 * t.cp)
        message = f"With cp {t.cp} the sequence length must divide by {2 * t.cp}, and {t.seq_len}"
        yield error(f"{message} does not. Use {either(*near)}.", "seq_len", *use("seq_len", *near))
    if a.on("--tp-comm-overlap") and not (a.on("--sequence-parallel") and (t.tp or 1) > 1):
        yield error("--tp-comm-overlap needs --sequence-parallel, and tp above 1.", "tp")


def _decay(a: Arguments, context: Context) -> Iterator[Problem]:
    t = context.training
    decay, warmup = length(a, "--lr-decay") or t.steps, warmup_steps(t.warmup or 0, t.steps)
    if decay and warmup and decay <= warmup <= (t.steps or warmup):  # a longer one is refused too
        message = f"Megatron needs a warm-up shorter than the decay of {count(decay, 'step')}"
        fixes = use("warmup", decay // 10)
        yield error(f"{message}, not {warmup:,}. Use {decay // 10}, say.", "warmup", *fixes)


def _connections(a: Arguments, context: Context) -> Iterator[Problem]:
    t, one = context.training, context.environ.get(CONNECTIONS) == "1"
    if fsdp := a.find(*FSDP):
        if one:
            fix = Fix("Set it to 8", {"env": {CONNECTIONS: "8"}})
            yield error(f"{fsdp} needs {CONNECTIONS} to be unset or above 1.", "env", fix)
    elif max(t.tp or 1, t.cp or 1) > 1 and not one and (context.capability or 0) < BLACKWELL:
        certain = context.capability and not a.on("--overlap-moe-expert-parallel-comm")
        message = f"With tp or cp, Megatron needs {CONNECTIONS}=1 on GPUs before Blackwell."
        fix = Fix("Set it to 1", {"env": {CONNECTIONS: "1"}})
        yield (error if certain else warning)(f"{message} Set it with --env.", "env", fix)
