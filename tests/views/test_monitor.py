import math
import re
import shutil
import time
from pathlib import Path

import pytest

import nblaunch
from nblaunch.client.job import Job
from nblaunch.errors import Failure
from nblaunch.spec.plan import Change
from nblaunch.spec.problems import warning
from nblaunch.store.records import Mark, NodeReport, Usage
from nblaunch.store.requests import SET, STOP
from nblaunch.system.files import write_record
from nblaunch.views.markup import join
from nblaunch.views.monitor import FIRST_CHARTS, Monitor
from tests.support import write
from tests.views.generated import HOSTILE, falling, series
from tests.views.pages import SLOTS, Page, curves, page, press

pytestmark = pytest.mark.usefixtures("manual_ticks")

TOKEN = "hf_" + "a1B2" * 8
OOM = Failure(
    kind="gpu-oom",
    rank=1,
    message="CUDA out of memory.",
    line="cell:12: loss.backward()",
    advice="Halve the batch size.",
    traceback="Traceback (most recent call last)",
    echoes=(0,),
    retry={"batch_size": 16, "grad_accum": 2},
)


def saved(monitor):
    return Page(join(monitor.static_content()[0]))


def size(monitor):
    html = sum(len(getattr(monitor.widget, slot)) for slot in SLOTS)
    return html + sum(
        16 * len(curves(monitor.widget, i)[0]) for i in range(len(monitor.widget.charts))
    )


def test_the_head_says_how_the_job_is_going(generate):
    run = generate("digits")
    run.summary(series("loss", [2.0, 0.25]), step=100, total=400, rate=2.5)
    text = page(Monitor(run.job), "head").text
    for fact in ("running", "digits", "2 CPU ranks", "100 / 400", "loss 0.25", "2.5 steps/s"):
        assert fact in text
    assert "ETA 2m 00s" in text


def test_a_cold_start_says_why(generate):
    run = generate()
    run.status(start="cold", cold_because="It uses another Python.")
    assert "cold start (It uses another Python)" in page(Monitor(run.job), "head").text


def test_notes_warnings_changes_and_the_queue_are_shown(generate):
    run = generate(problems=(warning("No floor."),), changes=(Change("--lr", "1e-5", "3e-4"),))
    run.status(state="queued", detail="Waiting for GPU 0.", notes=("--lr was never read.",))
    text = page(Monitor(run.job), "notices").text
    for message in ("No floor.", "--lr: 1e-5 → 3e-4", "Waiting for GPU 0.", "--lr was never read."):
        assert message in text


def test_a_view_sends_nothing_while_nothing_changes(generate):
    run = generate()
    run.status(started=None)  # so that no clock runs
    run.summary(series("loss", [1.0, math.nan]))
    run.print(0, "hello")
    monitor = Monitor(run.job)
    assert [monitor.tick() for _ in range(3)] == [0, 0, 0]
    run.print(1, "more")
    run.summary(falling())
    assert [monitor.tick() for _ in range(2)] == [1, 0]


def test_the_last_draw_has_all_that_the_job_wrote(generate):
    run = generate()
    monitor = Monitor(run.job)
    run.summary(series("loss", [3.0, 2.0, 1.0]))
    run.print(1, b"unfinished")
    run.end()
    monitor.tick()
    assert not monitor.needs_ticks
    assert curves(monitor.widget) == [[3.0, 2.0, 1.0]]
    assert "1 │ unfinished" in saved(monitor).text
    assert saved(monitor).all("img")[0]["src"].startswith("data:image/svg+xml")
    assert "stop" not in page(monitor).actions


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_is_an_alert(generate, bad):
    run = generate()
    run.summary(series("loss", [2.0, 1.0, bad]))
    notices = page(Monitor(run.job), "notices")
    assert "loss became NaN or infinite at step 2" in notices.text
    assert notices.all("div")[0]["role"] == "alert"


def test_a_failure_comes_first_with_its_line_and_advice(generate):
    run = generate()
    run.status(notes=("A note.",))
    monitor = Monitor(run.end("failed", failure=OOM).job)
    for text in (page(monitor, "notices").text, saved(monitor).text):
        order = ["Rank 1 failed", "out of memory", "loss.backward()", "Halve", "Rank 0", "A note."]
        assert sorted(order, key=text.index) == order
    assert "Rerun with --batch-size 16 --grad-accum 2" in page(monitor).text
    assert not saved(monitor).all("button")


@pytest.mark.parametrize(("button", "options"), [(0, OOM.retry), (1, {"resume": True})])
def test_a_rerun_takes_over_the_view(generate, monkeypatch, button, options):
    run, second, asked = generate(), generate("second"), []
    run.event(0, "saved", step=10)
    monkeypatch.setattr(Job, "rerun", lambda _, **given: asked.append(given) or second.job)
    monitor = Monitor(run.end("failed", failure=OOM).job)
    press(monitor, "rerun", button)
    assert asked == [options]
    assert monitor.needs_ticks
    assert f'nblaunch.attach("{second.id}")' in page(monitor).text
    assert "out of memory" not in page(monitor).text


def test_resume_is_offered_only_with_a_checkpoint(generate, folder):
    run = generate(output_dir=str(folder)).end("stopped")
    assert "Resume" not in page(Monitor(run.job)).text
    (folder / "checkpoint-20").mkdir()
    assert "Resume" in page(Monitor(run.job)).text


def test_stop_asks_and_does_not_wait(generate):
    run = generate()
    monitor = Monitor(run.job)
    press(monitor, "stop")
    assert STOP.is_made(run.run)
    assert "Stopping…" in page(monitor, "head").text


def test_an_earlier_run_of_the_cell_can_be_stopped_from_the_new_one(generate):
    old, new = generate(), generate()
    job = new.job
    job.earlier = [old.job]
    monitor = Monitor(job)
    assert f"{old.id}, is still running" in page(monitor).text
    press(monitor, "stop", 1)
    assert (STOP.read(old.run), STOP.read(new.run)) == ("", None)
    old.end("stopped")
    monitor.tick()
    assert "earlier run" not in page(monitor).text


def test_the_learning_rate_control_comes_with_the_scheduler(generate):
    run = generate()
    monitor = Monitor(run.job)
    assert "set_lr" not in page(monitor).actions
    run.event(0, "steerable")
    run.summary(falling(), marks=(Mark(40, "lr 0.001"),))
    monitor.tick()
    assert "set_lr" in page(monitor).actions
    assert monitor.widget.charts[0]["marks"] == [{"step": 40, "label": "lr 0.001"}]
    monitor.act("set_lr", "fast")
    assert "--lr takes a number" in page(monitor, "reply").text
    monitor.act("set_lr", "1e-3")
    assert SET.read(run.run).values == {"lr": 0.001}


def test_the_stack_that_differs_comes_first(generate, monkeypatch):
    stacks = dict.fromkeys(range(8), "all_reduce") | {5: "sleep"}
    monkeypatch.setattr(Job, "stacks", lambda _: stacks)
    monitor = Monitor(generate().job)
    press(monitor, "stacks")
    text = page(monitor, "reply").text
    assert text.index("rank 5") < text.index("ranks 0-4, 6-7")
    press(monitor, "dismiss")
    assert not monitor.widget.reply


def test_each_attempt_is_listed(generate):
    run = generate()
    run.event(1, "raised", message="ValueError: bad batch", traceback="")
    for rank in (0, 1):
        run.start(rank, attempt=1)
        run.event(rank, "restored", step=40)
    run.status(attempt=1)
    text = page(Monitor(run.job)).text
    assert "attempt 2" in text
    assert text.index("Rank 1: ValueError: bad batch") < text.index(" 40 running")


def test_a_job_that_is_queued_again_keeps_its_curve_and_says_how_each_attempt_ended(generate):
    run = generate(steps=100)
    run.summary(series("loss", [2.0, 1.0]), rate=5.0)
    use = Usage(cpu_percent=98, memory_bytes=2**29)
    write_record(run.run.node_file(0), NodeReport(host="a", usage={0: use}))
    for rank in (0, 1):
        run.event(rank, "saved-before-end", step=1, error="no space" * rank)
        run.start(rank, attempt=1)
        run.event(rank, "steerable")
    run.event(0, "saved-before-end", step=2)
    run.status(state="queued")
    assert "saved step" not in page(Monitor(run.job)).text
    run.event(1, "saved-before-end", step=2)
    monitor = Monitor(run.job)
    shown = page(monitor)
    assert curves(monitor.widget) == [[2.0, 1.0]] and "step 2 / 100" in shown.text
    assert "saving step 1 failed: no space" in shown.text and "saved step 2" in shown.text
    assert not any(word in shown.text for word in ("ETA", "speed", "Resources", "learning rate"))
    assert "stop" in shown.actions


def test_a_requeued_scripts_attempts_are_listed_in_the_order_of_their_starts(generate):
    run = generate(nproc=1)
    run.start(0, launch=1)
    run.start(0, attempt=1)
    rows = re.findall(
        r" (\d) (\d) \w+ \d+ [\d:]+  ([a-z]+)", page(Monitor(run.job), "details").text
    )
    assert rows == [("1", "1", "ended"), ("2", "1", "restarted"), ("1", "2", "running")]


def test_each_ranks_usage_is_listed(generate):
    run = generate()
    use = Usage(cpu_percent=98, memory_bytes=2**29, gpu_percent=71, gpu_memory_bytes=2**34)
    write_record(run.run.node_file(0), NodeReport(host="a", usage={0: use, 1: use}))
    assert "1 a 98% 512 MiB 71% 16.0 GiB" in page(Monitor(run.job), "details").text


def test_a_thousand_ranks_are_merged_and_grouped_by_node(generate):
    run = generate(nproc=8, nnodes=128)
    for rank in range(1024):
        run.print(rank, "ready\n" + ("retrying" if rank == 700 else "step 1"))
    for node in range(128):
        usage = {8 * node + n: Usage(cpu_percent=50, memory_bytes=2**30) for n in range(8)}
        write_record(run.run.node_file(node), NodeReport(host=f"node{node:03}", usage=usage))
    monitor = Monitor(run.job)
    lines = [line.strip() for line in page(monitor, "logs").text.splitlines()]
    assert lines == ["0-1023 │ ready", "1,023 ranks │ step 1", "700 │ retrying"]
    assert len(page(monitor, "picker").all("optgroup")) == 128
    assert "1016-1023 node127 50% 1.00 GiB" in page(monitor, "details").text
    assert size(monitor) < 150_000
    monitor.act("logs", "node-87")
    assert "696-703 │ ready" in page(monitor, "logs").text


def test_one_rank_or_the_launcher_can_be_picked(generate):
    run = generate()
    for stream in ("rank-0", "rank-1", "launcher-0"):
        run.print(stream, f"from {stream}")
    monitor = Monitor(run.job)
    for choice, line in (("rank-1", "1 │ from rank-1"), ("launcher", "launcher │ from launcher-0")):
        monitor.act("logs", choice)
        assert page(monitor, "logs").text.splitlines() == [line]


@pytest.mark.parametrize(("rank", "shown"), [(1, False), (None, True)])
def test_the_launchers_report_does_not_bury_a_ranks_failure(generate, rank, shown):
    run = generate()
    run.print(1, "my last words")
    run.print("launcher-0", "ChildFailedError")
    monitor = Monitor(run.job)
    run.end("failed", failure=Failure(kind="exception", message="Boom.", rank=rank))
    monitor.tick()
    assert "my last words" in saved(monitor).text
    assert ("ChildFailedError" in saved(monitor).text) == shown
    monitor.act("logs", "launcher")
    assert "ChildFailedError" in page(monitor, "logs").text


def test_floods_leave_the_view_small(generate):
    run = generate()
    run.print(0, b"x" * 20_000_000 + b"\n\xff\xfe broken\n")
    run.print(1, "\n".join(f"{'wide ' * 300} {n}" for n in range(5000)))
    run.summary(
        *(falling(f"m{n}", 100) for n in range(32)), other_names=tuple(f"n{n}" for n in range(968))
    )
    run.status(notes=tuple(f"note {n}" for n in range(500)))
    monitor = Monitor(run.job)
    assert size(monitor) < 100_000
    assert page(monitor, "logs").text.endswith("4999\n")
    assert len(monitor.widget.charts) == FIRST_CHARTS
    assert "More charts (993)" in page(monitor).text
    while "more_charts" in page(monitor).actions:
        press(monitor, "more_charts")
    assert len(monitor.widget.charts) == 48
    assert "Filter the metrics to see the other 952." in page(monitor).text
    monitor.act("logs", "rank-0")
    assert "�� broken" in page(monitor, "logs").text


@pytest.mark.parametrize("text", [HOSTILE, f"key {TOKEN}", "lone \udc80 surrogate"])
def test_all_text_from_a_job_is_escaped_and_masked(generate, text):
    run = generate(text, changes=(Change(text, text, text),), problems=(warning(text),))
    run.print(0, f"{text}\n\x1b[31m{text[:12]}\x1b[1m{text[12:]}\n".encode(errors="replace"))
    run.event(0, "raised", message=text, traceback=text)
    run.start(0, attempt=1)
    run.summary(series(f"loss {text}", [1.0, math.nan]), marks=(Mark(0, text),))
    run.status(notes=(text,), hang=text, start="cold", cold_because=text, detail=text)
    running = Monitor(run.job)
    failure = Failure(
        kind="error", **dict.fromkeys(("message", "advice", "line", "traceback"), text)
    )
    for monitor in (running, Monitor(run.end("failed", failure=failure).job)):
        chart = monitor.widget.charts[0]
        markup = [getattr(monitor.widget, slot) for slot in SLOTS]
        markup += [join(monitor.static_content()[0]), chart["title"], chart["marks"][0]["label"]]
        shown = Page(*markup)
        assert not shown.all("script")
        assert not any("onerror" in attributes for _, attributes in shown.elements)
        assert (HOSTILE in shown.text) == (text == HOSTILE)
        assert TOKEN[12:].encode() not in "".join(markup).encode()
        assert TOKEN[12:] not in monitor.static_content()[1]


def test_a_deleted_run_folder_ends_the_view(generate):
    run = generate()
    monitor = Monitor(run.job)
    shutil.rmtree(run.run.path)
    monitor.tick()
    assert "lost" in page(monitor, "head").text
    assert "The run folder was deleted." in page(monitor).text
    assert not monitor.needs_ticks


def test_a_view_that_no_page_shows_is_not_drawn(generate):
    monitor = Monitor(generate().job)
    for count, ticking in ((1, True), (0, False), (1, True)):
        monitor.widget.set_state({"_view_count": count})
        assert monitor.needs_ticks == ticking


def test_a_job_that_has_stopped_stepping_has_no_speed_and_no_eta(generate):
    run = generate()
    run.summary(falling(), total=400, rate=2.5, stepped=time.time() - 100)
    text = page(Monitor(run.job), "head").text
    assert "last step 1m 4" in text
    assert "speed" not in text
    assert "ETA" not in text


def test_stacks_have_the_users_frames_with_their_source(generate, monkeypatch):
    script = write("train.py", "x = 1\ntime.sleep(x)\n")
    ours = Path(nblaunch.__file__).parent / "shipping" / "running.py"
    places = [(script, "<module>"), (ours, "_execute"), ("<frozen runpy>", "_run_code")]
    frames = "".join(f'  File "{path}", line 2 in {name}\n' for path, name in places)
    idle = 'Thread 0x2:\n  File "/lib/python3.11/threading.py", line 1 in wait\n'
    dump = f"{idle}\nCurrent thread 0x1 (most recent call first):\n{frames}"
    monkeypatch.setattr(Job, "stacks", lambda _: {0: dump})
    monitor = Monitor(generate().job)
    press(monitor, "stacks")
    stack = f'File "{script}", line 2, in <module>\n  time.sleep(x)'
    assert page(monitor, "reply").text == f"Stack of rank 0{stack}Close"


def test_a_trackers_page_is_linked_only_if_it_is_on_the_web(generate):
    run = generate()
    run.event(0, "tracker", tracker="MLflow", url="http://localhost:5000/#/runs/1")
    run.event(0, "tracker", tracker="Other", url="javascript:alert(1)")
    links = page(Monitor(run.job), "head").all("a")
    assert [link["href"] for link in links] == ["http://localhost:5000/#/runs/1"]
