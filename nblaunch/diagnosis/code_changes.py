"""The notices about the record of a job's code: what has changed, and what it lacks."""

from nblaunch.store.folder import RunFolder
from nblaunch.store.provenance import listed, provenance_of


def code_notices(run: RunFolder) -> list[tuple[str, str]]:
    """Each one's kind and message. The ranks report others by themselves."""
    provenance = provenance_of(run)
    notices = list(provenance.notices) if provenance else []
    if changed := {name for node in run.nodes().values() for name in node.changed_files}:
        text = (
            f"These files have changed since the launch: {listed(changed)}. A bash script reads "
            "files as they are, so the job may have run other code than its record shows."
        )
        notices.append(("code-changed", text))
    return notices
