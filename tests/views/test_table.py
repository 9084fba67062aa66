import pytest

import nblaunch
from nblaunch.views.markup import join
from nblaunch.views.overlay import Overlay
from nblaunch.views.table import PAGE, JobTable
from nblaunch.views.text import describe
from tests.views.generated import HOSTILE, falling, series
from tests.views.pages import Page, curves, page, press

pytestmark = pytest.mark.usefixtures("by_hand")


@pytest.fixture
def pair(generate):
    slow = generate("slow", options={"lr": 1e-4, "batch_size": 8})
    fast = generate("fast", options={"lr": 1e-2, "batch_size": 8}, source="train()\nmore()")
    slow.summary(series("lr", [1e-4]), series("loss", [2.0, 1.5]))
    fast.summary(series("loss", [2.0, 0.5]))
    return slow, fast


def test_the_table_gains_new_jobs(generate):
    table = JobTable(nblaunch.jobs())
    assert "No job was launched" in page(table).text
    generate("digits").summary(series("loss", [0.5]), total=10)
    table.tick()
    assert "digits running 0s 2 1 / 10 0.5" in page(table).text.replace("1s", "0s")


def test_a_row_opens_and_stops_its_own_job(pair):
    slow, fast = pair
    table = JobTable(nblaunch.jobs())
    press(table, "stop", 1)
    assert (slow.run.asked("stop"), fast.run.asked("stop")) == ("", None)
    press(table, "open", 0)
    assert curves(table.root().children[1]) == [[2.0, 0.5]]
    press(table, "open", 0)
    assert len(table.root().children) == 1


def test_older_jobs_come_on_request(generate):
    for _ in range(PAGE + 1):
        generate().end()
    table = JobTable(nblaunch.jobs())
    assert page(table).actions.count("open") == PAGE
    press(table, "more")
    assert page(table).actions.count("open") == PAGE + 1


def test_a_damaged_run_folder_is_named(generate):
    generate().run.manifest_file.write_text("{")
    assert "is damaged" in page(JobTable(nblaunch.jobs())).text


def test_a_comparison_overlays_curves_and_lists_only_what_differs(pair):
    overlay = Overlay(nblaunch.compare("slow", "fast"))
    assert curves(overlay.widget) == [[2.0, 1.5], [2.0, 0.5]]
    assert [curve["bold"] for curve in overlay.widget.charts[0]["curves"]] == [False, True]
    text = page(overlay).text
    assert "fast best running 0.01" in text
    assert "+more()" in text
    assert "batch_size" not in text


def test_a_comparison_is_final_when_its_last_job_is(pair):
    overlay = Overlay(nblaunch.compare("slow", "fast"))
    press(overlay, "stop_all")
    for run in pair:
        assert overlay.needs_ticks
        assert run.run.asked("stop") is not None
        run.end("stopped")
        overlay.tick()
    assert not overlay.needs_ticks
    assert "2 stopped" in page(overlay).text


def test_a_large_sweep_shares_its_points(generate):
    runs = [generate(options={"lr": n + 1}) for n in range(40)]
    for run in runs:
        run.summary(falling(steps=1000))
    overlay = Overlay(nblaunch.compare(run.job for run in runs))
    assert len(curves(overlay.widget)) == 40
    assert sum(map(len, curves(overlay.widget))) < 5000


def test_names_and_values_stay_text(generate):
    for source in (HOSTILE, "other"):
        run = generate(HOSTILE, source=source, options={"params": {"<script>": source}})
        run.summary(series(HOSTILE, [1.0]))
    jobs = nblaunch.jobs()
    for view in (JobTable(jobs), Overlay(nblaunch.compare(jobs, metric=HOSTILE))):
        for shown in (page(view), Page(join(view.picture()[0]))):
            assert not shown.all("script")
            assert not any("onerror" in attributes for _, attributes in shown.elements)
            assert "<script>" in shown.text


def test_a_terminal_gets_aligned_tables(pair):
    header, fast, _ = describe(nblaunch.jobs()).splitlines()
    assert header.split() == ["Job", "Id", "State", "Age", "Ranks", "Step", "Last", "loss"]
    assert (fast[:4], fast[len(header) - 3 :]) == ("fast", "0.5")
    assert describe(nblaunch.compare("slow", "fast")).splitlines()[2].endswith("0.5  best")
