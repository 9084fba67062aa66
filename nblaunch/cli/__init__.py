"""The `nblaunch` command."""

import os
import sys
from collections.abc import Sequence

from nblaunch.errors import LaunchError
from nblaunch.system.disk_errors import explain


def main(argv: Sequence[str] | None = None) -> int:
    """The one place where errors become messages and exit codes."""
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        if words[:1] == ["doctor"]:  # before the import below, which a broken install would fail
            from nblaunch.cli.doctor import run_doctor

            return run_doctor(words[1:])
        from nblaunch.cli.commands import dispatch

        return dispatch(words)
    except LaunchError as error:
        print(f"nblaunch: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if not error.filename:
            raise
        print(f"nblaunch: Cannot use {error.filename}: {explain(error)}", file=sys.stderr)
        return 2
