"""`python -m nblaunch.backends.sender` reads one notification from stdin, and sends it."""

import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.codec import from_json
from nblaunch.store.folder import RunFolder
from nblaunch.store.notifications import record_unsent

TIMEOUT = 60.0  # Apprise limits each read from a socket, but not the whole of an answer


@dataclass(frozen=True)
class Notification:
    urls: tuple[str, ...]
    title: str
    body: str
    level: str  # Apprise's: info, success, warning or failure
    subject: str  # its name in the run folder
    run: str  # where a failure is recorded; may be empty

    def record_failure(self, cause: str) -> None:
        if self.run:
            text = f'--notify could not send "{self.title}": {cause}'
            record_unsent(RunFolder(Path(self.run)), self.subject, text)


def deliver(message: Notification, timeout: float = TIMEOUT) -> None:
    """To all services at once. Apprise's own errors are not kept, since they may quote a URL."""
    try:
        import apprise
    except ImportError:
        message.record_failure(f"{sys.executable} has no Apprise.")
        return
    services, accepted = list(apprise.Apprise(list(message.urls))), set()

    def send(number: int) -> None:
        if apprise.Apprise([services[number]]).notify(
            message.body,
            message.title,
            apprise.NotifyType(message.level),
            apprise.NotifyFormat.TEXT,  # so that a service which shows HTML gets it escaped
        ):
            accepted.add(number)

    threads = [threading.Thread(target=send, args=[n], daemon=True) for n in range(len(services))]
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.start()
    causes = [] if services else ["Apprise could not read the URL"]
    for number, (service, thread) in enumerate(zip(services, threads, strict=True)):
        thread.join(max(0, deadline - time.monotonic()))
        name = f"service {number + 1} ({service.service_name})"
        if thread.is_alive():
            causes.append(f"{name} gave no answer in {timeout:g} s")
        elif number not in accepted:
            causes.append(f"{name} refused it or could not be reached")
    if causes:
        message.record_failure(f"{'; '.join(causes)}. To see why, run: apprise -vv -b test URL")


if __name__ == "__main__":
    deliver(from_json(Notification, sys.stdin.buffer.read()))
    os._exit(0)  # a thread may still wait for its service
