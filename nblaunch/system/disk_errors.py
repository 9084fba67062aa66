"""The cause of an error from the file system that holds NBLAUNCH_HOME, and its fix."""

import contextlib
import errno
import os
from collections.abc import Iterator

from nblaunch.errors import LaunchError

_ELSEWHERE = "set NBLAUNCH_HOME to another folder"
_ENOTSUPP = 524  # Linux's internal code, which some cluster file systems pass on
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, _ENOTSUPP)
_ADVICE = {
    NO_LOCKS: (
        "nblaunch needs file locks (flock), and this file system gives none. Set NBLAUNCH_HOME to "
        "a folder on one that does, or ask the administrator to enable them (Lustre's mount "
        "option `flock`, or NFS's lock service)"
    ),
    (errno.ENOSPC,): f"Make room there, or {_ELSEWHERE}",
    (errno.EDQUOT,): f"Delete files or ask for a larger quota, or {_ELSEWHERE}",
    (errno.EROFS,): "Set NBLAUNCH_HOME to a folder that is not read-only",
    (errno.EACCES, errno.EPERM): f"Get permission to write there, or {_ELSEWHERE}",
    (errno.EEXIST, errno.ENOTDIR): f"A part of that path is a file. Move it, or {_ELSEWHERE}",
    (errno.EFBIG,): f"Raise the limit on a file's size (`ulimit -f`), or {_ELSEWHERE}",
    (errno.EMFILE, errno.ENFILE): "Close some files, or raise the limit (`ulimit -n`)",
    (errno.EAGAIN, errno.ENOMEM): "End some processes, or raise the limit (`ulimit -u`)",
}


def explain(error: OSError) -> str:
    cause = os.strerror(error.errno) if error.errno else str(error)
    fitting = (advice for codes, advice in _ADVICE.items() if error.errno in codes)
    return f"{cause}. {next(fitting, f'Check that file system, or {_ELSEWHERE}')}."


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns an OSError into a LaunchError. `action` completes the sentence "Cannot ..."."""
    try:
        yield
    except OSError as error:
        raise LaunchError(f"Cannot {action}: {explain(error)}") from None
