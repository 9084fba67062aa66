"""Runs shipped code on a rank, and reports where the rank is known to differ from the kernel."""

from collections.abc import Sequence
from pathlib import Path

from nblaunch.rank.hooks import variable_edits
from nblaunch.shipping.contents import CodeManifest
from nblaunch.shipping.library_settings import has_drawn_unseeded
from nblaunch.shipping.running import run_shipped
from nblaunch.store.events import Note, Noticed, own_rank, report, run_folder


def run_code(code: Path, argv: Sequence[str], held: set[str] | None = None) -> bool:
    """Returns whether the code has succeeded. `held` is as for `run_shipped`."""
    manifest, run, rank = CodeManifest.read(code), run_folder(), own_rank()
    for message in manifest.copied_trackers:
        report(Noticed("tracker-not-shared", message))
    for message in manifest.patches:
        report(Noticed("patch-not-sent", message))
    if rank == 0 and manifest.settings:
        report(Note(f"The ranks have the notebook's settings: {_list_settings(manifest)}."))
    result = run.result(rank) if run else None
    succeeded = run_shipped(code, argv, result, held, variable_edits())
    if rank == 0 and manifest.seed is not None and has_drawn_unseeded():
        report(
            Note(
                f"The notebook's torch.manual_seed({manifest.seed}) does not hold on the ranks, "
                "which draw their own numbers. To repeat a run, set the seed in the launched code."
            )
        )
    return succeeded


def _list_settings(manifest: CodeManifest) -> str:
    return ", ".join(
        f"{library}'s {name} is {value}"
        for library, settings in manifest.settings.items()
        for name, value in settings.items()
    )
