"""`cfg.save` and `cfg.restore`, on `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from nblaunch.errors import LaunchError
from nblaunch.rank import metrics
from nblaunch.rank.events import report
from nblaunch.rank.mesh import join_ranks
from nblaunch.rank.settings import Settings, job_name
from nblaunch.rank.shelf import Label, Shelf
from nblaunch.rank.snapshots import Snapshot, random_state, set_random_state, snapshots
from nblaunch.rank.zero import is_engine
from nblaunch.spec.values import whole

T = TypeVar("T")


def save(settings: Settings, step: Any, keep: Any, objects: dict[str, Any]) -> Path:
    step = _count("step", step, 0)
    keep = None if keep is None else _count("keep", keep, 1)
    engines, parts = _sort(settings, "save(step, ", objects)
    state: dict[str, Any] = {}
    rests = {}
    for name, part in parts.items():
        tensors, rests[name] = part.take()
        state.update({_key(settings, name, key, t): t for key, t in tensors.items()})
    state[f"rank-{settings.rank}"] = (rests, random_state())  # a tuple is pickled as one value

    shelf = Shelf(settings.output_dir, job_name())
    draft, room = _on_rank_0(lambda: (shelf.new_draft(), shutil.disk_usage(shelf.folder).free))
    try:
        for name, engine in engines.items():
            engine.save_checkpoint(draft, tag=name, save_latest=False)
        # torch's words for a full disk are "unexpected pos", so the room is stated with them.
        where = f"{shelf.folder}, which had {room / 1e6:,.0f} MB free"
        with _plain_errors(f"Step {step} could not be saved in {where}"):
            # Where copies differ, as BatchNorm's statistics do, rank 0's is the model's.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(state, checkpoint_id=draft, planner=planner)
    except LaunchError:
        shutil.rmtree(draft, ignore_errors=True)  # on a full disk, the logs need the room
        raise
    label = Label(
        step=step,
        time=time.time(),
        names=(*engines, *parts),
        world_size=settings.world_size,
        pp=settings.pp,
        ep=settings.ep,
        lr=settings.lr,
    )
    path = _on_rank_0(lambda: shelf.publish(draft, label, keep))
    settings.use("output_dir")
    report("saved", step=step)
    return path


def restore(settings: Settings, objects: dict[str, Any]) -> int:
    engines, parts = _sort(settings, "restore(", objects)
    settings.use("output_dir", "resume")
    found = _on_rank_0(lambda: _choose(settings))
    if found is None:
        return 0
    path, label = found
    _check_fit(settings, path, label, [*engines, *parts], bool(engines))
    same_ranks = label.world_size == settings.world_size
    twin = settings.rank if same_ranks else settings.stage * (label.world_size // label.pp)
    state: dict[str, Any] = {f"rank-{twin}": ()}
    with _plain_errors(f"{path} could not be loaded"):
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        blanks = {name: _blanks(settings, path, name, part, saved) for name, part in parts.items()}
        for name, tensors in blanks.items():
            state.update({_key(settings, name, key, t): t for key, t in tensors.items()})
        dcp.load(state, checkpoint_id=path)
    rests, randomness = state[f"rank-{twin}"]
    for name, engine in engines.items():
        engine.load_checkpoint(path, tag=name)
    for name, part in parts.items():
        part.put_back(blanks[name], rests[name])
        if label.lr and settings.lr is not None and settings.lr != label.lr:
            part.scale_lr(settings.lr / label.lr)
    if same_ranks:
        set_random_state(randomness)
    metrics.count_from(label.step)
    report("restored", step=label.step)
    return label.step


def _count(name: str, value: Any, least: int) -> int:
    try:
        return whole(value.item() if hasattr(value, "item") else value, least)
    except ValueError:
        message = f"save() takes a whole number from {least} as its {name}, not {value!r:.60}."
        raise LaunchError(message) from None


def _sort(
    settings: Settings, call: str, objects: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Snapshot]]:
    """DeepSpeed engines, which save themselves and their optimizers, and everything else."""
    objects = {name: value for name, value in objects.items() if value is not None}
    if not objects:
        raise LaunchError(f"Name the objects, as in cfg.{call}model=model, optimizer=optimizer).")
    if settings.world_size > 1:
        join_ranks(settings)
    engines = {name: value for name, value in objects.items() if is_engine(value)}
    others = {
        name: value
        for name, value in objects.items()
        if name not in engines and not (engines and hasattr(value, "param_groups"))
    }
    return engines, snapshots(others)


def _choose(settings: Settings) -> tuple[Path, Label] | None:
    """This job's own last checkpoint, or on `--resume` the last one of any job."""
    shelf = Shelf(settings.output_dir, job_name())
    if own := shelf.own():
        return own[-1]
    every = shelf.every()
    if settings.resume and every:
        return every[-1]
    if settings.resume:
        settings.note(f"There is no checkpoint in {shelf.folder}, so the job starts from step 0.")
    elif every:
        settings.note(
            f"The job starts from step 0, and leaves the earlier checkpoint {every[-1][0]} alone. "
            "Launch with --resume to go on from it."
        )
    return None


def _check_fit(settings: Settings, path: Path, label: Label, names: list[str], zero: bool) -> None:
    if missing := [name for name in names if name not in label.names]:
        raise LaunchError(
            f"{path} has {', '.join(label.names)}, and no {missing[0]}. "
            "Give restore() the names that save() had."
        )
    for size in ("pp", "ep", "world_size") if zero else ("pp", "ep"):
        if (then := getattr(label, size)) != (now := getattr(settings, size)):
            raise LaunchError(
                f"{path} was saved with {size} {then}, and cannot be loaded with {now}. "
                f"Launch with {size} {then}."
            )


def _prefix(settings: Settings, name: str, own_experts: bool) -> str:
    """Stages, and experts, may use one name for different weights. Those must not be merged."""
    stage = f"@stage{settings.stage}" if settings.pp > 1 else ""
    experts = f"@ep{settings.rank % settings.ep}" if own_experts and settings.ep > 1 else ""
    return f"{name}{stage}{experts}."


def _key(settings: Settings, name: str, key: str, tensor: Any) -> str:
    return _prefix(settings, name, not isinstance(tensor, DTensor)) + key


def _blanks(
    settings: Settings, path: Path, name: str, part: Snapshot, saved: dict[str, Any]
) -> dict[str, Any]:
    own = {
        key.removeprefix(prefix): entry
        for prefix in (_prefix(settings, name, True), _prefix(settings, name, False))
        for key, entry in saved.items()
        if key.startswith(prefix)
    }
    blanks = part.blanks(own)
    for key in sorted(own.keys() | blanks.keys()):
        then = tuple(own[key].size) if key in own else "absent"
        now = tuple(blanks[key].shape) if key in blanks else "absent"
        if then != now:
            raise LaunchError(
                f"{name}'s {key} is {then} in {path}, but {now} here. Build {name} as it was "
                "when it was saved, or launch without --resume."
            )
    return blanks


def _on_rank_0(action: Callable[[], T]) -> T:
    """One rank acts on the folder, and all learn the outcome, even if it is a failure."""
    outcome: list[Any] = [None]
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            outcome = [action()]
        except OSError as error:
            outcome = [LaunchError(f"The checkpoint folder cannot be used: {error}")]
    if dist.is_initialized():
        dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], LaunchError):
        raise outcome[0]
    return cast(T, outcome[0])


@contextlib.contextmanager
def _plain_errors(what: str) -> Iterator[None]:
    """torch's exception is no `Exception`, and buries the cause under every rank's traceback."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # a single process
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise LaunchError(f"{what}: {cause}") from cause
    except OSError as error:
        raise LaunchError(f"{what}: {error}") from None
