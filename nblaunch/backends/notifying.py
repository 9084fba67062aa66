"""Writes the messages of `--notify`, and starts a detached process that sends each one."""

import os
import select
import subprocess
import sys
from collections.abc import Mapping, Sequence

from nblaunch.backends import environment, sender
from nblaunch.backends.payload import JobPayload
from nblaunch.errors import Failure, LaunchError
from nblaunch.spec import variables
from nblaunch.spec.codec import to_json
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.store.folder import RunFolder
from nblaunch.store.job import Fingerprints
from nblaunch.store.notifications import claim
from nblaunch.store.records import State, Summary
from nblaunch.system.log import log_failure
from nblaunch.system.process_tree import not_adopting

_MOST_METRICS = 8
_MAX_LENGTH = 1500  # of a failure's text. Chat services cut a message at about 2,000 characters
_READING_TIME = 5.0  # for the metrics of a job whose supervisor has not summed them up
# bash would give a command in the background /dev/null as its stdin.
_IN_BACKGROUND = 'exec 3<&0; "$@" <&3 &'


def notify_end(
    payload: JobPayload, state: State, failure: Failure | None = None, *, wait: float = 0
) -> None:
    """Any process that has the job's secrets may call this. Only the first call sends.

    `wait` is as in `send_message`.
    """
    if _claim(payload, "end"):
        summary = _last_summary(payload)
        text = f"First cause ({failure.kind}): {failure}" if failure else ""
        title = f"was {state}" if state in ("stopped", "lost") else state
        lines = [text, lost_loss(summary) if summary else ""]
        _send(payload, "end", title, lines, summary, level_of(state), wait)


def notify_trouble(
    payload: JobPayload, subject: str, title: str, text: str, summary: Summary
) -> None:
    """Of a job that goes on. `title` follows the job's name. Each `subject` is sent once."""
    if _claim(payload, subject):
        _send(payload, subject, title, [text], summary, "warning")


def level_of(state: State) -> str:
    """Apprise's type for the message of an end."""
    return {"succeeded": "success", "failed": "failure"}.get(state, "info")


def lost_loss(summary: Summary) -> str:
    """A sentence, if a loss has been NaN or infinite."""
    for series in summary.series:
        if series.first_bad_step is not None and "loss" in series.name.lower():
            return f"{series.name} became NaN or infinite at step {series.first_bad_step:,}."
    return ""


def send_message(
    urls: Sequence[str],
    title: str,
    body: str,
    *,
    level: str = "info",
    run: RunFolder | None = None,
    subject: str = "end",
    environ: Mapping[str, str] | None = None,
    wait: float = 0,
) -> None:
    """It returns at once, and never raises. A failure to send is recorded in `run`.

    The sender outlives this process. Where it cannot, as in a Slurm step, `wait` gives it up to
    that many seconds. The caller masks the secrets that it knows.
    """
    if not (urls := tuple(url for url in urls if url != MASK)):
        return
    mask, folder = Masker(urls), str(run.path) if run else ""
    message = sender.Notification(urls, mask(title), mask(body), level, subject, folder)
    try:
        with not_adopting():  # or it would count as a process of the job, and be ended with it
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _IN_BACKGROUND, "sh", sys.executable, "-m", sender.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment.inherited(environ or os.environ),
                start_new_session=True,
            )
            shell.wait()
        assert shell.stdin and shell.stdout
        with shell.stdout:
            with shell.stdin:
                shell.stdin.write(to_json(message).encode())
            select.select([shell.stdout], [], [], wait)
    except OSError as error:
        message.record_failure(f"Its process did not start: {error.strerror}.")


def _claim(payload: JobPayload, subject: str) -> bool:
    """An adopted job has only masked URLs. A sweep sends one message for all its points."""
    options = payload.spec.options
    if not options.notify or MASK in options.notify or variables.TRIAL in options.env:
        return False
    try:
        manifest = payload.run.manifest()
        is_probe = variables.HOLD in manifest.plan.env  # Launch writes the manifest again
        return not is_probe and not manifest.sweep and claim(payload.run, subject)
    except LaunchError:  # the job has been deleted
        return False
    except OSError:  # on a full disk, two messages are better than none
        return True


def _send(
    payload: JobPayload,
    subject: str,
    title: str,
    lines: Sequence[str],
    summary: Summary | None,
    level: str,
    wait: float = 0,
) -> None:
    with log_failure("send a notification", LaunchError):
        run, manifest = payload.run, payload.run.manifest()
        environ = payload.environ or os.environ  # a Slurm task has the job's as its own
        mask = Masker(
            known_secrets(payload.spec, environ), Fingerprints(run, manifest.fingerprints)
        )
        footer = f"Job {manifest.id}, launched on {manifest.host}."
        parts = (mask(line)[:_MAX_LENGTH] for line in (*lines, _metrics_line(summary), footer))
        send_message(
            payload.spec.options.notify,
            f"{manifest.name} {title}",
            "\n".join(filter(None, parts)),
            level=level,
            run=run,
            subject=subject,
            environ=environ,
            wait=wait,
        )


def _last_summary(payload: JobPayload) -> Summary | None:
    """None if there is too much to read."""
    if (summary := payload.run.summary()) and summary.complete:
        return summary
    from nblaunch.metrics.aggregator import MetricsAggregator

    with log_failure("read the last metrics", Exception):
        metrics = MetricsAggregator.of_job(payload.run, payload.spec.options, payload.plan.steps)
        if metrics.advance(_READING_TIME):
            metrics.finish()
            return metrics.summary(complete=True)
    return None


def _metrics_line(summary: Summary | None) -> str:
    if summary is None:
        return "The last metrics are not known."
    of_total = f" of {summary.total:,}" if summary.total else ""
    step = "" if summary.step is None else f"Step {summary.step:,}{of_total}. "
    values = ", ".join(f"{s.name} {s.last:.6g}" for s in summary.series[:_MOST_METRICS])
    return step + (f"Last metrics: {values}." if values else "No metrics.")
