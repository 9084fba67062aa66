"""`job.rerun`: the same code and data again, with other options."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nblaunch.client.drafts import Ship
from nblaunch.client.job import Job
from nblaunch.client.launching import carry_out, options_of, wait_for
from nblaunch.client.scripts import draft_for
from nblaunch.errors import LaunchError
from nblaunch.shipping.contents import NO_PAST, Past
from nblaunch.spec.options import Options
from nblaunch.spec.secrets import MASK, fingerprint
from nblaunch.spec.spec import Spec

# Options that say one thing in two ways: a new value for one unsets the other.
_SAME_THING = (("nproc", "num_processes"), ("steps", "tokens"))
_BATCH = ("batch_size", "grad_accum", "global_batch_size")


def rerun(job: Job, keywords: Mapping[str, Any]) -> Job:
    job.run.manifest()  # it says so if the folder has been deleted
    options = changed(replace(job.spec.options, wait=False, resume=False), keywords)
    if options.resume and not options.output_dir:
        options = replace(options, output_dir=job.plan.output_dir)
    spec = _with_secrets(job, replace(job.spec, options=options))
    draft = draft_for(spec, code_of(job))
    draft.lineage = job.manifest.lineage
    outcome: Job = carry_out(draft)
    if options.wait and isinstance(outcome, Job):
        wait_for(outcome)
    return outcome


def changed(options: Options, keywords: Mapping[str, Any]) -> Options:
    """Apply changes, and let go of the older values that they would contradict."""
    new = options_of(keywords).chosen()
    stale = [old for pair in _SAME_THING for one, old in (pair, pair[::-1]) if one in new]
    result = options_of(keywords, options.updated(dict.fromkeys(stale)))
    if all(getattr(result, name) for name in _BATCH) and new.keys() & {*_BATCH, "nproc"}:
        derived = [
            name for name in ("grad_accum", "global_batch_size", "batch_size") if name not in new
        ]
        result = result.updated(dict.fromkeys(derived[:1]))
    return result


def code_of(job: Job) -> Ship | None:
    """Ships what this job ran, by hard links where it can: the data may be large."""

    def link_or_copy(source: str, copy: str) -> None:
        try:
            os.link(source, copy)
        except OSError:
            shutil.copy2(source, copy)

    def ship(folder: Path, *, past: Past = NO_PAST) -> None:
        shutil.copytree(job.run.code, folder, copy_function=link_or_copy)

    return ship if job.run.code.exists() else None


def _with_secrets(job: Job, spec: Spec) -> Spec:
    """Put back masked variables that this process has too, and refuse if any other is masked."""
    known = job.manifest.fingerprints
    found = {
        name: os.environ[name]
        for name, value in spec.options.env.items()
        if value == MASK and fingerprint(os.environ.get(name, "")) in known
    }
    spec = spec.updated(env=found)
    options = spec.options
    lacking = [f"env={{{name!r}: ...}}" for name, value in options.env.items() if MASK in value]
    lacking += [
        f"params={{{k!r}: ...}}" for k, value in options.params.items() if MASK in str(value)
    ]
    if lacking:
        raise LaunchError(
            f"Job {job.name} was given secrets, which are masked and not saved. "
            f"Give them again: job.rerun({', '.join(lacking)})."
        )
    if any(
        MASK in word for word in (*spec.target.args, *options.launcher_flags, options.sbatch or "")
    ):
        raise LaunchError(
            f"Job {job.name} had a secret on its line ({', '.join(job.manifest.masked)}), which is "
            "masked and not saved. Launch it again from its own cell or command."
        )
    if spec.target.form == "shell" and MASK in (spec.target.source or ""):
        raise LaunchError(
            f"The script of job {job.name} holds a secret, which is masked and not saved. "
            "Run its cell again."
        )
    return spec
