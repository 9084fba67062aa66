"""`cfg.save` and `cfg.restore`, on `torch.distributed.checkpoint`."""

import contextlib
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nblaunch.compat.torch import load_dtensor
from nblaunch.errors import LaunchError
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.deepspeed import is_engine
from nblaunch.integrations.random_state import random_state, set_random_state
from nblaunch.spec.values import parse_int
from nblaunch.store.events import Restored, Saved, report
from nblaunch.training import loop_saver
from nblaunch.training.checkpoint_store import CheckpointStore
from nblaunch.training.mesh import ensure_process_group
from nblaunch.training.object_state import ObjectState, Tensors, object_states

T = TypeVar("T")
DTensor = load_dtensor()


def save(context: RankContext, step: Any, keep: Any, objects: dict[str, Any]) -> Path:
    step = _parse_count("step", step, 0)
    keep = None if keep is None else _parse_count("keep", keep, 1)
    path = write(context, step, keep, objects)
    if saver := loop_saver.current():
        saver.saved(step, objects, is_last=_on_rank_0(saver.end.is_requested))
    return path


def write(context: RankContext, step: int, keep: int | None, objects: dict[str, Any]) -> Path:
    engines, parts = _classify(context, "save(step, ", objects)
    tensors, rests = {}, {}
    for name, part in parts.items():
        tensors[name], rests[name] = part.split()
    state = _flatten(context, tensors)
    state[f"rank-{context.rank}"] = (rests, random_state())  # a tuple is pickled as one value

    store = CheckpointStore(context)
    unfinished, free = _on_rank_0(store.begin)
    try:
        for name, engine in engines.items():
            engine.save_checkpoint(unfinished, tag=name, save_latest=False)
        # torch reports a full disk as "unexpected pos", so the message adds the free space.
        where = f"{store.folder}, which had {free / 1e6:,.0f} MB free"
        with _as_launch_error(f"Step {step} could not be saved in {where}"):
            # Where copies differ, as BatchNorm's statistics do, rank 0's is the model's.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(state, checkpoint_id=unfinished, planner=planner)
    except LaunchError:
        shutil.rmtree(unfinished, ignore_errors=True)  # on a full disk, the logs need the space
        raise
    path = _on_rank_0(lambda: store.commit(step, (*engines, *parts), keep))
    context.mark_used("output_dir")
    report(Saved(step))
    return path


def restore(context: RankContext, objects: dict[str, Any]) -> int | None:
    """Returns the step of the checkpoint that was loaded, or None if there is none to load."""
    engines, parts = _classify(context, "restore(", objects)
    context.mark_used("output_dir", "resume")
    if saver := loop_saver.current():
        saver.restored(objects)
    if not (found := _on_rank_0(CheckpointStore(context).choose)):
        return None
    path, metadata = found
    if missing := [name for name in (*engines, *parts) if name not in metadata.names]:
        raise LaunchError(
            f"{path} has {', '.join(metadata.names)}, and no {missing[0]}. "
            "Give restore() the names that save() had."
        )
    for size in ("pp", "ep", "world_size") if engines else ("pp", "ep"):
        if (was := getattr(metadata, size)) != (now := getattr(context, size)):
            raise LaunchError(
                f"{path} was saved with {size} {was}, and cannot be loaded with {now}. "
                f"Launch with {size} {was}."
            )

    same_ranks = metadata.world_size == context.world_size
    first_of_stage = context.pp_rank * (metadata.world_size // metadata.pp)
    rank_key = f"rank-{context.rank if same_ranks else first_of_stage}"
    with _as_launch_error(f"{path} could not be loaded"):
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        tensors = {name: _allocate(context, path, name, parts[name], saved) for name in parts}
        state = {rank_key: (), **_flatten(context, tensors)}
        dcp.load(state, checkpoint_id=path)
    rests, rng_state = state[rank_key]
    for name, engine in engines.items():
        engine.load_checkpoint(path, tag=name)
    for name, part in parts.items():
        part.load(tensors[name], rests[name])
        if metadata.lr and context.lr is not None and context.lr != metadata.lr:
            part.scale_lr(context.lr / metadata.lr)
    if same_ranks:
        set_random_state(rng_state)
    report(Restored(metadata.step, {str(path): metadata.time}))
    return metadata.step


def _parse_count(name: str, value: Any, minimum: int) -> int:
    try:
        return parse_int(value.item() if hasattr(value, "item") else value, minimum)
    except ValueError:
        message = f"save() takes a whole number from {minimum} as its {name}, not {value!r:.60}."
        raise LaunchError(message) from None


def _classify(
    context: RankContext, call: str, objects: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, ObjectState]]:
    """Separate DeepSpeed engines, which save themselves and their optimizers, from the rest."""
    objects = {name: value for name, value in objects.items() if value is not None}
    if not objects:
        raise LaunchError(f"Name the objects, as in cfg.{call}model=model, optimizer=optimizer).")
    if context.world_size > 1:
        ensure_process_group(context)
        _use_own_gpu(context)
    engines = {name: value for name, value in objects.items() if is_engine(value)}
    others = {
        name: value
        for name, value in objects.items()
        if name not in engines and not (engines and hasattr(value, "param_groups"))
    }
    return engines, object_states(others)


def _use_own_gpu(context: RankContext) -> None:
    """NCCL sends Python objects from the current GPU, which is 0 until a program sets another."""
    if "nccl" in dist.get_backend_config() and torch.cuda.current_device() == 0:
        torch.cuda.set_device(context.local_rank % torch.cuda.device_count())


def _prefix(context: RankContext, name: str, own_experts: bool) -> str:
    """The start of an object's keys. Pipeline stages, and experts, may reuse a weight's name."""
    stage = f"@stage{context.pp_rank}" if context.pp > 1 else ""
    experts = f"@ep{context.rank % context.ep}" if own_experts and context.ep > 1 else ""
    return f"{name}{stage}{experts}."


def _flatten(context: RankContext, tensors: dict[str, Tensors]) -> Tensors:
    """The tensors of all objects in one dict, by their keys in the checkpoint."""
    return {
        _prefix(context, name, not isinstance(tensor, DTensor)) + key: tensor
        for name, own in tensors.items()
        for key, tensor in own.items()
    }


def _allocate(
    context: RankContext, path: Path, name: str, part: ObjectState, saved: dict[str, Any]
) -> Tensors:
    """The tensors to load one object into. Their names and shapes must match the saved ones."""
    own = {
        key.removeprefix(prefix): entry
        for prefix in (_prefix(context, name, True), _prefix(context, name, False))
        for key, entry in saved.items()
        if key.startswith(prefix)
    }
    tensors = part.allocate(own)
    for key in sorted(own.keys() | tensors.keys()):
        was = tuple(own[key].size) if key in own else "absent"
        now = tuple(tensors[key].shape) if key in tensors else "absent"
        if was != now:
            raise LaunchError(
                f"{name}'s {key} is {was} in {path}, but {now} here. Build {name} as it was "
                "when it was saved, or launch without --resume."
            )
    return tensors


def _on_rank_0(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. Every rank returns its result, or raises its error."""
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
def _as_launch_error(what: str) -> Iterator[None]:
    """Raise only the first cause. torch's own error has every rank's traceback around it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # a single process
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise LaunchError(f"{what}: {cause}") from cause
    except OSError as error:
        raise LaunchError(f"{what}: {error}") from None
