"""Sends word, under `--notify`, of a hang or a NaN loss in a job that goes on."""

from collections.abc import Sequence

from nblaunch.backends.notifying import lost_loss, notify_trouble
from nblaunch.backends.payload import JobPayload
from nblaunch.supervisor.observer import Observer


class TroubleReporter:
    def __init__(self, payload: JobPayload, observer: Observer) -> None:
        self._payload, self._observer = payload, observer
        self._sent: set[str] = set()

    def check(self, restarts: Sequence[str]) -> None:
        """`restarts` has a note for each hang after which the ranks were restarted."""
        options, activity = self._payload.spec.options, self._observer.activity
        if not options.notify:
            return
        if text := lost_loss(self._observer.summary):
            self._send("nan", "has a NaN or infinite loss", text)
        for number, note in enumerate(restarts):
            self._send(f"hang-{number}", "hung, and was restarted", note)
        # A silence is only a guess. One like those that the job has come out of is no news.
        is_longer = activity.silence > 2 * activity.longest_silence
        if activity.hang and is_longer and not options.hang_timeout:
            text = f"It has made no progress for {activity.silence:.0f} s.\n{activity.hang}"
            self._send(f"silence-{activity.longest_silence:.1f}", "seems to hang", text)

    def _send(self, subject: str, title: str, text: str) -> None:
        if subject not in self._sent:
            self._sent.add(subject)
            notify_trouble(self._payload, subject, title, text, self._observer.summary)
