"""`job.rerun`: the same code and data again, with other options."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nblaunch.backends.recording import Origin
from nblaunch.backends.submitting import code_of
from nblaunch.client.submission import Submission, options_of
from nblaunch.errors import LaunchError, OptionError
from nblaunch.shipping.recorded_files import known_values, masked_file
from nblaunch.spec.secrets import MASK, fingerprint, variable_of
from nblaunch.spec.spec import Spec, working_folder
from nblaunch.store.job import StoredJob
from nblaunch.store.provenance import CodeRecord, read_code_record
from nblaunch.system.files import bytes_of


def resubmission(job: StoredJob, keywords: Mapping[str, Any], exact: bool = False) -> Submission:
    job.run.manifest()  # it raises if the folder has been deleted
    if job.spec.is_group:
        raise OptionError(f"To start group {job.name} again, run its first cell again.")
    options = options_of(keywords, replace(job.spec.options, wait=False, resume=False))
    if options.resume and not options.output_dir:
        options = replace(options, output_dir=job.output_dir)
    spec = _with_secrets(job, replace(job.spec, options=options))
    submission = Submission(spec, code_of(job.run))
    submission.lineage = job.manifest.lineage
    submission.origin = origin_of(job, submission.spec, exact)
    return submission


def origin_of(job: StoredJob, spec: Spec, exact: bool) -> Origin | None:
    """For a launch of `spec` that repeats the job. With `exact`, it runs the recorded files."""
    if record := read_code_record(job.run):
        if not exact:
            return Origin(job.id, record, {})
        variables = job.run.source_variables(working_folder(spec), node=0)
        return Origin(job.id, record, variables | _secrets_of_files(job, record, spec))
    if exact:
        raise LaunchError(
            f"Job {job.name} has no record of its files: an earlier version of nblaunch launched "
            "it. job.rerun() runs today's files."
        )
    return None


def _secrets_of_files(job: StoredJob, record: CodeRecord, spec: Spec) -> dict[str, str]:
    """They are not saved. This process, today's file or any variable may still have each."""
    found: dict[str, str] = {}
    for name, file in record.files.items():
        if not file.secrets:
            continue
        today = bytes_of(os.path.join(working_folder(spec), name))
        values = (*os.environ.values(), *spec.options.env.values())
        known = masked_file(name, today, frozenset()).secrets | {variable_of(v): v for v in values}
        known |= known_values
        if not known.keys() >= set(file.secrets):
            raise LaunchError(
                f"{name} of job {job.name} had a secret, which is masked and not saved. Put it "
                "back into that file, or give it again: job.rerun(exact=True, env={'SECRET': ...})."
            )
        found |= {variable: known[variable] for variable in file.secrets}
    return found


def _with_secrets(job: StoredJob, spec: Spec) -> Spec:
    """Put back masked variables that this process has too, and refuse if any other is masked."""
    known = job.manifest.fingerprints
    found = {
        name: os.environ[name]
        for name, value in spec.options.env.items()
        if value == MASK and fingerprint(os.environ.get(name, "")) in known
    }
    spec = spec.updated(env=found)
    options = spec.options
    missing = [f"env={{{name!r}: ...}}" for name, value in options.env.items() if MASK in value]
    missing += [f"params={{{k!r}: ...}}" for k, v in options.params.items() if MASK in str(v)]
    missing += ["notify=..."] if MASK in options.notify else []
    if missing:
        raise LaunchError(
            f"Job {job.name} was given secrets, which are masked and not saved. "
            f"Give them again: job.rerun({', '.join(missing)})."
        )
    if MASK in " ".join((*spec.target.args, *options.launcher_flags, options.sbatch or "")):
        raise LaunchError(
            f"Job {job.name} had a secret on its line ({', '.join(job.manifest.masked)}), which is "
            "masked and not saved. Launch it again from its own cell or command."
        )
    if not spec.target.shipped and MASK in (spec.target.source or ""):
        raise LaunchError(
            f"The script of job {job.name} holds a secret, which is masked and not saved. "
            "Run its cell again."
        )
    return spec
