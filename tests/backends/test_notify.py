"""`--notify`, against a server on loopback."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import nblaunch
from nblaunch import LaunchError, OptionError
from nblaunch.backends import notifying, sender
from nblaunch.backends.payload import JobPayload
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.store.folder import new_run
from nblaunch.store.notifications import unsent
from nblaunch.system import locks
from tests.support import printed, until, write

pytest.importorskip("apprise")

KEY = "k3y0fthe5ervice"
TOKEN = "a-long-secret-value"


class Service(ThreadingHTTPServer):
    """The first part of a URL's path says how it answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.messages, self.closing = [], threading.Event()

    def url(self, answer="accepts"):
        return f"json://127.0.0.1:{self.server_port}/{answer}/{KEY}?rto=600"

    def message(self, title):
        return until(lambda: [m for m in self.messages if m["title"] == title])[0]

    def titles(self):
        return sorted(message["title"] for message in self.messages)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.messages.append(json.loads(body))
        if self.path.startswith("/hangs"):
            self.server.closing.wait()
        self.send_response(200 if self.path.startswith("/accepts") else 500)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def service():
    with Service() as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.closing.set()
        server.shutdown()


def files_with(text, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if text.encode() in path.read_bytes()]


def payload_of(job, spec=None):
    return JobPayload(path=str(job.dir), spec=spec or job.spec, plan=job.plan, environ={})


def test_the_end_is_sent_once_with_the_metrics_and_the_cause_and_no_secret(service, folder):
    program = """
        import os, nblaunch
        nblaunch.log(loss=0.25, step=3)
        raise ValueError("no access with " + os.environ["API_TOKEN"])
    """
    urls = [service.url(), service.url("refuses")]
    job = nblaunch.launch(write("train.py", program), notify=urls, env={"API_TOKEN": TOKEN}).wait()
    message = service.message("train failed")
    assert message["type"] == "failure"
    assert f"(exception): Rank 0: ValueError: no access with {MASK}" in message["message"]
    assert "Step 3. Last metrics: loss 0.25." in message["message"]
    [text] = until(lambda: unsent(job.run))
    assert [(n.kind, n.message) for n in job.notices] == [("not-notified", text)]
    assert 'could not send "train failed": service 2 (JSON) refused it' in text
    notifying.notify_end(payload_of(job), "failed", wait=60)
    assert service.titles() == ["train failed"] * 2

    assert files_with(KEY, job.dir.parent.parent) == []
    assert files_with(KEY, job.export(folder / "export")) == []
    listed = subprocess.check_output([sys.executable, "-m", "nblaunch", "ls", "--json"], text=True)
    assert job.id in listed and KEY not in listed


def test_a_rerun_keeps_the_url_only_where_it_is_known(service):
    job = nblaunch.launch(write("quick.py", "pass"), notify=service.url()).check()
    assert job.rerun(name="again").check() and service.message("again succeeded")
    attach = f"import nblaunch; nblaunch.attach({job.id!r}).rerun()"
    elsewhere = subprocess.run([sys.executable, "-c", attach], capture_output=True, text=True)
    assert "Give them again: job.rerun(notify=...)" in elsewhere.stderr


def test_a_process_with_the_url_sends_the_end_that_an_adopted_supervisor_leaves(service):
    job = nblaunch.launch(write("logs.py", "import nblaunch\nnblaunch.log(loss=2)")).check()
    until(lambda: not locks.is_held(job.run.lock_file))
    job.run.summary_file.unlink()
    masked = replace(job.spec, options=replace(job.spec.options, notify=(MASK,)))
    notifying.notify_end(payload_of(job, masked), "succeeded", wait=60)
    notifying.notify_end(
        payload_of(job, job.spec.updated(notify=service.url())), "stopped", wait=60
    )
    [message] = service.messages
    assert (message["title"], "loss 2." in message["message"]) == ("logs was stopped", True)


def test_nan_and_a_silence_are_sent_and_a_service_that_hangs_holds_up_nothing(service):
    program = """
        import time, nblaunch
        for step, loss in enumerate((1.0, float("nan"), float("nan")), 1):
            nblaunch.log(loss=loss, step=step)
        time.sleep(600)
    """
    options = {"notify": service.url("hangs"), "env": {"NBLAUNCH_SILENCE": "2"}}
    job = nblaunch.launch(write("train.py", program), **options)
    lost = service.message("train has a NaN or infinite loss")
    assert "loss became NaN or infinite at step 2." in lost["message"]
    assert "time.sleep(600)" in service.message("train seems to hang")["message"]
    job.stop()
    service.message("train was stopped")
    until(lambda: not locks.is_held(job.run.lock_file), sender.TIMEOUT / 2)
    assert (len(service.messages), unsent(job.run)) == (3, [])
    service.closing.set()
    until(lambda: len(unsent(job.run)) == 3)  # so the job's end has ended no sender


def test_a_hang_is_sent_when_the_ranks_have_restarted(service):
    program = """
        import os, time
        print("ready")
        time.sleep(600 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0") + 1)
    """
    options = {"notify": service.url(), "hang_timeout": 3, "max_restarts": 1}
    nblaunch.launch(write("train.py", program), **options).check()
    assert "Attempt 1 hung" in service.message("train hung, and was restarted")["message"]
    service.message("train succeeded")
    assert len(service.messages) == 2


def test_a_service_that_never_answers_is_given_up(service):
    (run := new_run()).create()
    message = sender.Notification((service.url("hangs"),), "t", "b", "info", "end", str(run.path))
    sender.deliver(message, timeout=0.5)
    assert "service 1 (JSON) gave no answer in 0.5 s" in unsent(run)[0]


def test_a_probe_sends_nothing_until_its_panel_launches_it(service):
    write("quick.py", "print('ran')")
    script = write("run.sh", "torchrun --standalone quick.py")
    assert KEY not in repr(nblaunch.plan(script, notify=service.url(), name="planned"))
    panel = nblaunch.launch(script, notify=service.url(), panel=True)
    assert (f"--notify '{MASK}'" in panel.line, KEY in panel.line) == (True, False)
    panel.launch()
    printed(until(lambda: panel.job), "ran")
    service.message("run succeeded")
    assert service.titles() == ["run succeeded"]


@pytest.mark.parametrize("url", [f"nosuch://{KEY}", KEY, f"tgram://{KEY}", MASK])
def test_a_url_that_apprise_cannot_read_is_refused_and_not_shown(url, caplog):
    with pytest.raises(OptionError, match="Apprise cannot read it") as error:
        nblaunch.launch(write("quick.py", "pass"), notify=url)
    assert KEY not in str(error.value) + caplog.text


def test_without_apprise_the_launch_is_refused_with_the_fix(service, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(LaunchError, match=r"pip install 'nblaunch\[notify\]'"):
        nblaunch.launch(write("quick.py", "pass"), notify=service.url())


@pytest.mark.parametrize(
    "text", ["--notify {}", "--notify={}", "--notify '{}' -n 2", 'launch(f, notify="{}")']
)
def test_a_url_is_masked_in_any_line_whatever_its_scheme(text):
    assert Masker()(text.format(f"ntfy://{KEY}/a,b?c=d")) == text.format(MASK)
    assert Masker()(text.format("always")) == text.format("always")
