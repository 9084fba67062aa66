import base64
import math
import re

import pytest

import nblaunch
from nblaunch.client.job import Job
from nblaunch.store.requests import STOP
from nblaunch.views.charts import GREY
from nblaunch.views.markup import join
from nblaunch.views.monitor import Monitor
from nblaunch.views.sweep import SweepView
from nblaunch.views.sweep_plots import PlottedPoint, sweep_plots
from nblaunch.views.table import JobTable
from nblaunch.views.text import describe
from tests.views.generated import HOSTILE, GeneratedSweep
from tests.views.pages import Page, curves, page, press

pytestmark = pytest.mark.usefixtures("manual_ticks")


@pytest.fixture
def search(generate):
    search = GeneratedSweep(generate, ("lr", "act", "same"), planned=8)
    search.add("succeeded", [2, 1, 0.9], lr=1e-4, act="relu", same=1)
    search.add("pruned", [2, 0.1], lr=1e-1, act="gelu", same=1)
    search.add("failed", [0.01], lr=1.0, act="gelu", same=1)
    search.add("succeeded", [2, 1, 0.5], lr=1e-3, act="gelu", same=1)
    search.add("running", [2], lr=1e-2, act="relu", same=1)
    return search


def plots(html):
    """The SVG of each, by its description."""
    images = Page(html).all("img")
    return {i["alt"]: base64.b64decode(i["src"].partition(",")[2]).decode() for i in images}


def across(values, logarithmic=()):
    """The pixels of finished points with these settings, and the plot's labels."""
    points = [PlottedPoint({"k": value}, 1.0, True) for value in values]
    svg = plots(sweep_plots(points, "loss", "min", {"k": "k"}, logarithmic))["Plot of loss by k"]
    return [int(x) for x in re.findall(r"M(\d+),\d+h0", svg)], re.findall('middle">([^<]*)', svg)


def test_the_best_point_comes_first_and_is_never_a_pruned_one(search):
    sweep = nblaunch.attach(search.id)
    view = SweepView(sweep)
    assert sweep.best == nblaunch.compare(sweep).best == search.points[3].job
    counts = "sweep of 8 points · 2 succeeded · 1 pruned · 1 failed · 1 running · 3 to come"
    for text in (page(view, "head").text, Page(join(view.static_content()[0])).text):
        assert counts in text and "Best so far lr 0.001 act gelu same 1 loss 0.5" in text
    assert describe(sweep).splitlines()[:2] == [
        f"search: running ({counts})",
        "Best so far: lr 0.001 · act gelu · same 1 · loss 0.5",
    ]
    assert "1 pruned 0.1 2 0.1 gelu" in page(view, "controls").text
    assert view.widget.charts[0]["curves"][1]["colour"] == GREY


def test_a_pruned_point_is_called_so_in_every_view(search):
    job = search.points[1].job
    head = page(Monitor(job), "head")
    assert "pruned" in head.text and "pruned" in describe(job).splitlines()[0]
    assert {"class": "nbl-state nbl-pruned"} in head.all("span")
    assert "1 pruned" in describe(nblaunch.attach(search.id))


def test_each_setting_that_varies_has_a_plot_in_which_pruned_points_are_rings(search):
    drawn = plots(SweepView(nblaunch.attach(search.id)).widget.notices)
    names = "Best loss by points ended", "loss by lr", "loss by act"
    assert list(drawn) == [f"Plot of {name}" for name in names]
    by_lr = drawn["Plot of loss by lr"]
    assert len(re.findall(r"h0", by_lr)) == 2
    assert re.findall(f'<path d="([^"]*)" stroke="{GREY}" fill="none"', by_lr)[0].count("a") == 1
    assert ">0.1<" not in drawn["Plot of Best loss by points ended"]


def test_an_axis_is_logarithmic_linear_or_of_categories_as_its_values_ask():
    assert across([1e-4, 1e-3, 1e-2]) == ([60, 165, 270], ["1e-4", "1e-3", "0.01"])
    assert across([1, 5, 9])[0] == across([0, 0.5, 1])[0] == [60, 165, 270]
    assert across([1, 2, 4], logarithmic=["k"])[0] == [60, 165, 270]
    assert len(across(["b", None, True, [1, 2], "b"])[1]) == 4
    assert len(across([math.nan, math.inf, 1])[0]) == 3


def test_trials_come_while_it_is_open_and_it_is_final_only_with_the_sweep(generate):
    search = GeneratedSweep(generate, ("lr",), planned=3, mode="max")
    view = SweepView(nblaunch.attach(search.id))
    assert "3 to come" in page(view).text
    for lr in (1, 2):
        search.add("succeeded", [lr], lr=lr)
        view.tick()
        assert view.needs_ticks and f"Best so far lr {lr} loss {lr}" in page(view).text
    last = search.add("running", [0, 3], lr=3)
    view.tick()
    assert "Best so far lr 3 loss 3 at step 1 (running)" in page(view).text
    press(view, "stop_all")
    assert STOP.is_made(search.folder) and STOP.is_made(last.run)
    search.end("stopped")
    view.tick()
    assert "stop_all" not in page(view).actions
    view.tick()
    assert not view.needs_ticks


def test_a_large_sweep_shows_a_page_and_reads_few_of_its_points_again(generate, monkeypatch):
    search = GeneratedSweep(generate, ("lr",), planned=120)
    for n in range(120):
        state = "succeeded" if n < 60 else "running" if n == 60 else "queued"
        search.add(state, [9, abs(n - 41)][: 2 * (n < 60)], lr=n + 1)
    view = SweepView(nblaunch.attach(search.id))
    while view.is_reading:
        view.tick()
    assert re.search(r"41 best succeeded 0 .* 60 running", page(view, "controls").text)
    assert page(view).actions.count("open") == 20 and len(curves(view.widget)) == 19
    assert len(describe(nblaunch.attach(search.id)).splitlines()) == 24

    asked, status = set(), Job.status
    monkeypatch.setattr(Job, "status", lambda job: asked.add(job) or status(job))
    view.tick()
    assert 0 < len(asked) <= 8
    search.points[-1].end("stopped")
    for _ in range(20):
        view.tick()
    assert "1 stopped" in page(view, "head").text
    for _ in range(7):
        press(view, "page", 1)
    assert "101 to 120 of 120" in page(view).text


def test_the_table_of_jobs_folds_a_sweeps_points_under_it(search, generate):
    generate("alone")
    table = JobTable(nblaunch.jobs())
    assert "4 / 8 points" in page(table).text and "lr=" not in page(table).text
    _, alone, sweep = describe(nblaunch.jobs()).splitlines()
    assert alone.startswith("alone") and sweep.startswith("search (sweep)")
    press(table, "unfold")
    assert page(table).text.count("lr=") == 5 and "same=1 pruned" in page(table).text
    press(table, "open", 1)
    assert "Best so far" in table.root.children[1].children[0].head
    press(table, "stop", 1)
    assert STOP.is_made(search.folder)
    press(table, "unfold")
    assert "lr=" not in page(table).text


def test_names_and_values_stay_text(generate):
    search = GeneratedSweep(generate, (HOSTILE,), planned=2, name=HOSTILE)
    for value in (HOSTILE, "<script>\x01"):
        search.add("succeeded", [1.0], **{HOSTILE: value})
    view = SweepView(nblaunch.attach(search.id))
    pages = [page(view), page(JobTable(nblaunch.jobs())), Page(join(view.static_content()[0]))]
    for shown in (*pages, *map(Page, plots(view.widget.notices).values())):
        assert not shown.all("script")
        assert not any("onerror" in attributes for _, attributes in shown.elements)
