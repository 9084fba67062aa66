"""`job.provenance`, and the digest of what a launch would record."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from nblaunch.backends.registry import backend_for
from nblaunch.client.submission import Submission
from nblaunch.planning.sources import find_sources
from nblaunch.shipping.contents import CodeManifest
from nblaunch.store.folder import new_run
from nblaunch.store.job import StoredJob
from nblaunch.store.provenance import read_code_record


def provenance(job: StoredJob) -> dict[str, Any]:
    job.run.manifest()  # it raises if the folder has been deleted
    if not (record := read_code_record(job.run)):
        return {"files": {}, "packages": {}, "git": None}
    diff = record.diff and job.mask(record.diff)
    return {
        "files": {name: file.sha256 for name, file in record.files.items()},
        "packages": record.packages,
        "git": {"commit": record.commit, "diff": diff} if record.commit else None,
    }


def code_digest(submission: Submission) -> str:
    """It changes with the code, its files and its values, but not with a tensor's elements."""
    spec, origin = submission.spec, submission.origin
    plan = backend_for(spec).plan(spec, new_run(), os.environ)
    with tempfile.TemporaryDirectory(prefix="nblaunch-") as temporary:
        code = Path(temporary, "code")
        if submission.ship:
            submission.ship(code, with_buffers=False)
        recorded = origin.record.files if origin and origin.exact else None
        files = find_sources(spec, plan, code, os.environ).files if recorded is None else recorded
        shipped = sorted([*code.glob("*.py"), *code.glob("*.pickle")])
        hashes = [files[name].sha256 for name in sorted(files)]
        hashes += (hashlib.sha256(file.read_bytes()).hexdigest() for file in shipped)
        settings = CodeManifest.read(code).settings if submission.ship else {}
    target = spec.target.entry, spec.target.args, spec.target.source
    return hashlib.sha256(ascii((target, settings, hashes)).encode()).hexdigest()
