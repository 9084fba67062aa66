"""Shows an estimate as a bar, the search for a batch size as a table, and both in a job's view."""

from collections.abc import Iterator

from nblaunch.planning.batch_sizes import MARGIN
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.secrets import Masker
from nblaunch.spec.sizes import format_size, write_size
from nblaunch.store.batch_search import BatchSearch, Measurement
from nblaunch.store.folder import RunFolder
from nblaunch.store.timing import PeakMemory, peak_memory
from nblaunch.system.files import read_record
from nblaunch.views import cards
from nblaunch.views.markup import Content, Html, fold, join, table, tag

REALLY_RUNS = (
    "Only the tensors are fake: all else that the code does before its second step, such as "
    "reading data or writing files, really happens."
)
_ALLOWANCE = {
    "cuda": "a guess at what a GPU holds besides tensors: the CUDA context, NCCL and fragmentation",
    "cpu": "a guess at what a process holds besides tensors",
}
_BADGES = {
    True: ("succeeded", "fits"),
    False: ("failed", "does not fit"),
    None: ("plain", "estimate"),
}
_PREFIXES = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def estimate_card(estimate: Estimate) -> Html:
    """What `--estimate` shows."""
    return join(
        estimate_bar(estimate),
        estimate_notes(estimate),
        tag("p.muted", REALLY_RUNS),
    )


def estimate_bar(estimate: Estimate, basis: str = "", measured: PeakMemory | None = None) -> Html:
    """The verdict, the bar and its legend. `basis` says how it was derived from other estimates."""
    tone, verdict = _BADGES[estimate.fits]
    peak = tag("b.name", f"{'≈ ' * bool(basis)}{format_size(estimate.peak_bytes)}")
    remarks = ("of tensors on each rank", "sharded by formula" * estimate.by_formula, basis)
    sizes = {part: size for part, size in estimate.parts.items() if size}
    sizes |= {"allowance": estimate.allowance_bytes} if estimate.allowance_bytes else {}
    legend = (
        join(
            tag("span.figure", tag(f"span.key.{part}"), cards.figure(part, format_size(size))), " "
        )
        for part, size in sizes.items()
    )
    return join(
        cards.title_row(
            tag(f"span.state.{tone}", verdict), peak, " · ".join(filter(None, remarks))
        ),
        _bar(sizes, estimate.device_memory, is_derived=bool(basis)),
        tag("div.figures", legend),
        tag("div.figures", (cards.figure(*figure) for figure in _figures(estimate, measured))),
    )


def estimate_notes(estimate: Estimate) -> Html:
    """What the estimate is for, and what its figures assume."""
    notes = [f"For {estimate.settings()}. The parts are those at the moment of the peak."]
    notes += map(Masker(), estimate.notes)
    if estimate.allowance_bytes:
        notes.append(f"The allowance is {_ALLOWANCE[estimate.device]}.")
    if estimate.device_memory is None:
        notes.append("To see whether it fits, give a device's memory: --device-memory 80GB.")
    return join(tag("p.muted", note) for note in notes)


def _bar(sizes: dict[str, int], memory: int | None, is_derived: bool) -> Html:
    """As long as the device's memory. If the parts are longer, a line marks where that ends."""
    total = sum(sizes.values())
    scale = max(total, memory or 0, 1)
    parts = [
        tag(f"div.{part}", style=f"width: {size / scale:.2%}", title=f"{part}: {format_size(size)}")
        for part, size in sizes.items()
    ]
    if memory and total > memory:
        over = f"width: {1 - memory / scale:.2%}"
        parts.append(tag("div.over", style=over, title=f"{format_size(total - memory)} too much"))
    label = f"{format_size(total)} of {format_size(memory)}" if memory else format_size(total)
    return tag(f"div.memory{'.derived' * is_derived}", parts, role="img", aria_label=label)


def _figures(estimate: Estimate, measured: PeakMemory | None) -> Iterator[tuple[str, str]]:
    if memory := estimate.device_memory:
        spare = memory - estimate.peak_bytes - estimate.allowance_bytes
        as_typed = write_size(memory)
        in_decimal = f" ({as_typed})" if as_typed.endswith(("GB", "MB", "TB")) else ""
        yield "device", f"{format_size(memory)}{in_decimal}"
        yield "free" if spare >= 0 else "too much", format_size(abs(spare))
    if flops := estimate.flops_per_step:
        prefix, scale = next((each for each in _PREFIXES if flops >= each[1]), ("", 1))
        yield "a rank's step", f"{flops / scale:,.3g} {prefix}FLOPs"
    if measured:
        yield _measured(measured)


def _measured(peak: PeakMemory) -> tuple[str, str]:
    label = (
        "measured peak of tensors"
        if peak.kind == "allocated"
        else "measured peak of the whole process"
    )
    return label, format_size(peak.bytes)


def search_table(search: BatchSearch) -> Html:
    """The estimates and trials so far, and the notes on them."""
    header = "By", "Batch size", "Tensors", "Limit", "Result"
    mask = Masker()
    rows = [[*map(mask, _cells(each, search.batch_size))] for each in search.measurements]
    return join(
        rows and tag("div.trials", table(header, rows, numbers=(1, 2, 3))),
        (tag("p.muted", mask(note)) for note in (*_terms(search), *search.notes)),
    )


def search_progress(search: BatchSearch) -> Html:
    """With no activity, the search has ended without an answer."""
    state = (
        tag("span.state.running", "searching") if search.activity else tag("span.state", "ended")
    )
    title = cards.title_row(
        state, tag("b.name", "The largest batch size that fits"), search.activity
    )
    return join(title, search_table(search))


def _cells(measured: Measurement, answer: int | None) -> list[str]:
    sizes = (
        "" if size is None else format_size(size)
        for size in (measured.peak_bytes, measured.limit_bytes)
    )
    is_answer = measured.source == "trial" and measured.batch_size == answer
    return [
        measured.source,
        f"{measured.batch_size:,}",
        *sizes,
        measured.outcome + ", chosen" * is_answer,
    ]


def _terms(search: BatchSearch) -> Iterator[str]:
    if memory := search.device_memory:
        yield f"The limit leaves {MARGIN:.0%} of {format_size(memory)} free."
    if total := search.global_batch_size:
        yield f"The batch size has to divide each rank's share of the global batch of {total:,}."


def job_memory(run: RunFolder) -> Content:
    """For a job's view: its estimate beside its measured peak, and how its batch size was found."""
    search = read_record(run.batch_search_file, BatchSearch)
    figures = [cards.figure(*figure) for figure in _job_figures(run)]
    return join(
        figures and tag("div.figures", figures),
        fold(search.summary(), search_table(search), open=not search.remembered)
        if search
        else None,
    )


def job_memory_lines(run: RunFolder) -> Iterator[str]:
    """As `job_memory`, in plain text."""
    if figures := list(_job_figures(run)):
        yield " · ".join(f"{label} {value}" for label, value in figures)
    if search := read_record(run.batch_search_file, BatchSearch):
        yield search.summary()
        yield from (f"  {line}" for line in map(Masker(), search.lines()))


def _job_figures(run: RunFolder) -> Iterator[tuple[str, str]]:
    if not (estimate := read_record(run.estimate_file, Estimate)):
        return
    measured = peak_memory(run)
    for_gpu = measured and measured.kind == "resident" and estimate.device == "cuda"
    yield (
        f"estimated peak of tensors{' on a GPU' if for_gpu else ''}",
        format_size(estimate.peak_bytes),
    )
    if measured:
        yield _measured(measured)
