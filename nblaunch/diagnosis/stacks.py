"""Compares the ranks' stacks, to show which ranks wait and which one differs."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nblaunch.diagnosis.tracebacks import StackFrame, first_user_frame, frames, is_ours, threads

_MAX_LOCATIONS = 4
_MAX_RANGES = 8
# A file in which a rank waits for others, and what to call the wait, if not by its function.
_WAITS = (
    (re.compile(r"/torch/distributed/(?:distributed_c10d|rendezvous)\.py$"), ""),
    (re.compile(r"/torch/distributed/(?!elastic/|launcher/|run\.py|c10d_logger)"), "a collective"),
    (re.compile(r"/torch/nn/parallel/distributed\.py$"), "DDP"),
    (re.compile(r"/torch/autograd/"), "the backward pass"),
)
_TIMED_WAIT = "/nblaunch/integrations/speed.py"  # its hook is around the wait for a collective
_CONNECTS = " in _create_c10d_store\n"
_NOBODY_SERVES = (
    "No rank has reached the rendezvous address. Under torchrun, only the launcher's own port is "
    "served, never one that the program chose. Call init_process_group with no init_method, and "
    "do not set MASTER_ADDR or MASTER_PORT in the program. To choose the port, give --master-port."
)


@dataclass(frozen=True)
class _StackLocation:
    line: StackFrame  # the user's, if the stack has one
    wait: str  # the collective, if the rank is in one
    inside: str  # otherwise the library function that the user's line has led to


def rank_ranges(ranks: Iterable[int]) -> str:
    """Writes ranks as "0-3, 7"."""
    runs = itertools.groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])
    ends = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def name_ranks(ranks: Iterable[int]) -> str:
    """Writes "Rank 1" or "Ranks 0-3, 7", in a few words however many they are."""
    ranks = set(ranks)
    ranges = rank_ranges(ranks).split(", ")
    more = f", … ({len(ranks):,} in all)" if len(ranges) > _MAX_RANGES else ""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(ranges[:_MAX_RANGES])}{more}"


def explain(stacks: Mapping[int, str], may_agree: bool = True) -> str:
    """A sentence for each location of ranks: those that wait first, then the most common ones.

    Without `may_agree`, the ranks are known to differ even if their stacks do not.
    """
    located: dict[_StackLocation, list[int]] = {}
    no_stack = []
    for rank in sorted(stacks):
        if location := _location(stacks[rank]):
            located.setdefault(location, []).append(rank)
        else:
            no_stack.append(rank)
    locations = sorted(located, key=lambda location: (not location.wait, -len(located[location])))
    shown = locations[:1] + locations[1:][1 - _MAX_LOCATIONS :]  # the first, and the rarest
    sentences = [_sentence(at, located[at], differs=at is not shown[0]) for at in shown]
    if others := [rank for at in locations if at not in shown for rank in located[at]]:
        sentences.append(f"{name_ranks(others)} {'are' if others[1:] else 'is'} elsewhere.")
    if no_stack:
        sentences.append(f"{name_ranks(no_stack)} gave no stack.")
    elif len(locations) == 1 and len(stacks) > 1 and may_agree:
        sentences.append("No rank differs.")
    if stacks and all(_CONNECTS in dump for dump in stacks.values()):
        sentences.append(_NOBODY_SERVES)
    return " ".join(sentences)


def users_stack(dump: str) -> str:
    """A faulthandler dump as a traceback: from the user's outermost line inwards, with source.

    Other threads follow if they run the user's code.
    """
    main, *others = (frames(thread)[::-1] for thread in (threads(dump) or [dump])[::-1])
    parts = [_format(main), *(_format(s) for s in others if first_user_frame(s))]
    return "\nIn another thread:\n".join(parts) or dump


def _format(stack: list[StackFrame]) -> str:
    outermost = first_user_frame(stack)
    shown = (f for f in stack[stack.index(outermost) if outermost else 0 :] if not _is_hook(f))
    return "\n".join(frame.as_in_traceback() for frame in shown)


def _is_hook(frame: StackFrame) -> bool:
    """Some hooks run below a function that keeps `torch.compile` out of them."""
    is_guard = frame.path.endswith("/torch/_dynamo/eval_frame.py") and frame.function == "_fn"
    return is_guard or is_ours(frame)


def _location(dump: str) -> _StackLocation | None:
    stack = frames((threads(dump) or [dump])[-1])
    if not stack:
        return None
    if stack[0].path.endswith(_TIMED_WAIT):
        stack = list(itertools.dropwhile(_is_hook, stack)) or stack
    line = first_user_frame(stack) or stack[0]
    wait = ""
    for pattern, name in _WAITS:
        if pattern.search(stack[0].path):
            run = itertools.takewhile(lambda frame: "/torch/distributed/" in frame.path, stack)
            wait = name or [f.function for f in run if pattern.search(f.path)][-1]
            break
    inner = f"{stack[0].function} ({stack[0].path.rpartition('/')[2]})"
    return _StackLocation(line, wait, "" if wait or line is stack[0] else inner)


def _sentence(location: _StackLocation, ranks: list[int], differs: bool) -> str:
    one = len(ranks) == 1
    subject = name_ranks(ranks)
    if differs:
        subject += " differs: it" if one else " differ: they"
    if location.wait:
        verb = f"wait{'s' * one} in {location.wait}"
    else:
        verb = ("is" if one else "are") + (location.inside and f" in {location.inside}")
    return f"{subject} {verb} at {location.line}."
