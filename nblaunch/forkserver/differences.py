"""Says why a fork would differ from a new interpreter. Each answer is empty if it would not."""

import re
import time
from collections.abc import Mapping

from nblaunch.backends.payload import JobPayload
from nblaunch.forkserver import user_code
from nblaunch.forkserver.preload import LOADED, installed_names
from nblaunch.system.files import stat_of

# Read where we cannot watch: as the interpreter or a native library loads, or by their prefix.
_NATIVE = re.compile(
    r"(LD|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC|GLIBC|ATEN|DNNL|ONEDNN|NPY|GLOG|HSA|C10|LC|PYTORCH)_\w+"
    r"|(FSSPEC|TQDM)_\w+|TORCH_(CPP|SHOW|DISTRIBUTED|USE)_\w+|PYTHON[A-Z_0-9]+|LANG|TZ"
)
# Set again in each rank, or read only when CUDA starts.
_RESTORED = {"OMP_NUM_THREADS", "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PWD"}
_ASSIGNMENT = re.compile(
    r"""environ\[\s*['"](\w+)['"]\s*\]\s*=[^=]|(?:environ\.(?:setdefault|pop)|putenv)\(\s*['"](\w+)"""
    r"|environ(?:\.update\(|\s*\|=)([^)]{0,2000})"
)
# Importing scikit-learn or Lightning sets these in the kernel. They change no result.
_HARMLESS = {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "PYTORCH_NVML_BASED_CUDA_CHECK"}
_RECENTLY = 1.0  # seconds


def why_outdated(since: float) -> str:
    """Why no job can use the forkserver any more. A check from after `since` is not repeated."""
    if LOADED.checked < since:
        began = time.monotonic()
        if reason := _changed_package():
            return reason
        LOADED.checked = began
    return ""


def why_outdated_since_check() -> str:
    """A package can be upgraded while a job is queued, or before its ranks are restarted."""
    return why_outdated(since=time.monotonic() - _RECENTLY)


def changed_variable(env: Mapping[str, str]) -> str:
    """Why a job with this environment needs another forkserver."""
    for name, _ in sorted(env.items() ^ LOADED.environ.items()):
        set_by_import = name in LOADED.variables_set and env.get(name) == LOADED.variables_set[name]
        if _read_at_import(name) and not set_by_import:
            return f"{name} is read at import, and has another value in the forkserver"
    return ""


def why_unfit_for_rank(env: Mapping[str, str]) -> str:
    """A launcher sets variables of its own."""
    return _odd_threads(env) or changed_variable(env)


def why_unfit(payload: JobPayload, code: str) -> str:
    """Why this job, whose own code is `code`, cannot use any forkserver with these libraries."""
    env = payload.job_environ
    if reason := LOADED.unusable_because or _odd_threads(env):
        return reason
    for name, value in LOADED.variables_set.items():
        if value.startswith(LOADED.folder):
            return f"{name} is a relative path, which a library completes at its import"
    if LOADED.lacks_remote_module and "RemoteModule" in code:
        return "this torch's RemoteModule needs a temporary folder that it makes at import"
    for name in re.findall(r"\w+", " ".join(map("".join, _ASSIGNMENT.findall(code)))):
        as_it_is = name in env and re.search(rf"""{name}['"]\W+{re.escape(env[name])}['"]""", code)
        if (_read_at_import(name) or name == "OMP_NUM_THREADS") and not as_it_is:
            return f"the program sets {name}, which is read at import"
    folders = user_code.search_path(payload)
    return next(
        (why for f in folders for why in LOADED.searches.differences(f, LOADED.packages)), ""
    )


def _odd_threads(env: Mapping[str, str]) -> str:
    """Such as a list, for nested loops."""
    names = (n for n in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if not env.get(n, "1").isdecimal())
    return next((f"{name} is read at import, and is no plain number" for name in names), "")


def _read_at_import(name: str) -> bool:
    if name in _RESTORED or name in _HARMLESS:
        return False
    return bool(name in LOADED.variables_read or _NATIVE.fullmatch(name))


def _changed_package() -> str:
    if others := installed_names() ^ LOADED.installed:
        return f"{min(others)} was installed or removed since the forkserver started"
    files = zip(LOADED.files.split("\0"), LOADED.modified, strict=False)
    changed = next((path for path, then in files if stat_of(path).st_mtime_ns != then), None)
    return f"{changed} has changed since the forkserver started" if changed else ""
