"""Reads torch's flight recorder, which lists a process's latest collectives. It is private."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# NCCL has a recorder of its own. An older torch has none for gloo.
_DUMPS = ("_dump_nccl_trace", "_dump_fr_trace")


@dataclass(frozen=True, kw_only=True)
class Collective:
    name: str  # such as all_reduce
    group: str  # the name of its process group; the default one is "0"
    number: int | None  # within that group; a send or a receive has none
    inputs: list[tuple[str, list[int]]]  # torch's name for each tensor's type, and its shape
    frames: list[tuple[str, int, str]]  # path, line and function, the innermost first
    began: int


def recorders(torch: Any) -> list[Callable[[], bytes]]:
    c10d = getattr(torch._C, "_distributed_c10d", None)
    return [getattr(c10d, name) for name in _DUMPS if hasattr(c10d, name)]


def oldest_unfinished(dumps: list[Callable[[], bytes]]) -> Collective | None:
    """It raises LookupError if nothing was recorded, as when the recorder is turned off.

    With gloo, `state` stays "scheduled" for ever, and only `retired` shows the end.
    """
    entries = [entry for dump in dumps for entry in pickle.loads(dump()).get("entries", ())]
    if not entries:
        raise LookupError("nothing is recorded")
    unfinished = (e for e in entries if not e["retired"] and e["state"] != "completed")
    return min(map(_collective, unfinished), key=lambda each: each.began, default=None)


def _collective(entry: dict[str, Any]) -> Collective:
    shapes = entry["input_sizes"]
    types = entry.get("input_dtypes") or [""] * len(shapes)
    return Collective(
        name=entry["profiling_name"].partition(":")[2] or entry["profiling_name"],
        group=str(entry["process_group"][0]),
        number=None if entry.get("is_p2p") else entry.get("collective_seq_id"),
        inputs=list(zip(types, shapes, strict=False)),
        frames=[(f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())],
        began=entry["time_created_ns"],
    )
