"""The views in Chromium, on a real Jupyter server."""

import base64
import re

import pytest
from playwright.sync_api import expect

import nblaunch
from nblaunch.store.records import Mark
from tests.support import printed, until
from tests.views.generated import HOSTILE, falling, series
from tests.views.lab import CHROMIUM, serve

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

SETUP = "%load_ext nblaunch\nimport nblaunch"
ENDLESS = """\
%%launch -n 2 --devices cpu --name endless --lr 0.1
import itertools, time, torch
cfg = nblaunch.config()
model = cfg.wrap(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr)
scheduler = cfg.scheduler(optimizer)
print("hello from", cfg.rank)
for step in itertools.count():
    optimizer.step(), scheduler.step()
    nblaunch.log(step=step, loss=1 / (step + 1), lr=optimizer.param_groups[0]["lr"])
    time.sleep(0.1)
"""
BUSY = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
FRAGILE = """\
%%launch --devices cpu --name fragile
import torch
cfg, model = nblaunch.config(), torch.nn.Linear(1, 1)
if step := cfg.restore(model=model):
    print("went on from", step)
else:
    cfg.save(7, model=model)
    raise ValueError("a bad " + "batch")
"""
SCROLL_UP = """logs => new Promise((done) => {
    logs.addEventListener("scroll", () => done());
    logs.scrollTo(0, -300);
})"""
PANEL = """\
%%launch --panel --devices cpu --name clicked --lr 0.1 --steps 10 --set width=4
cfg = nblaunch.config()
print("got", cfg.batch_size, cfg.grad_accum, cfg.schedule, cfg.world_size, cfg.params["width"])
"""


@pytest.fixture(scope="module")
def server(module_folder, tmp_path_factory):
    with serve(module_folder, tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture
def create(server, monkeypatch):
    """Opens a notebook. The test then shares the kernel's folder and jobs."""
    monkeypatch.chdir(server.root)
    monkeypatch.setenv("NBLAUNCH_HOME", str(server.root.parent / "home"))

    opened = []

    def create(*cells, app="lab"):
        opened.append(server.open(server.write(SETUP, *cells), app))
        opened[-1].run(0)
        return opened[-1]

    yield create
    for notebook in opened:
        notebook.close()
        assert not notebook.errors
    for job in nblaunch.jobs():
        job.request_stop()
    assert "rate exceeded" not in server.log.read_text()


def live(cell):
    return cell.locator(".nbl-live").first


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).first.click()


def points(view):
    return int(view.locator(".nbl-plot").first.get_attribute("aria-label").split()[-2])


def watch_it_grow(view):
    before = points(view)
    until(lambda: points(view) > before)


def stored(notebook, cell):
    return notebook.save().cells[cell].outputs[-1].data


def test_a_job_is_watched_steered_and_stopped_across_a_reload(create, server):
    notebook = create(ENDLESS, BUSY)
    view = live(notebook.run(1))
    expect(view.locator(".nbl-logs")).to_contain_text("1 │ hello from 1")
    other = notebook.start(2)
    watch_it_grow(view)
    (server.root / "go").touch()
    expect(other).to_be_empty()
    expect(notebook.cell(1).locator(".nbl-still")).to_be_hidden()

    notebook.reload()
    view = live(notebook.cell(1))
    watch_it_grow(view)
    view.get_by_label("Whose output").select_option("Rank 0")
    expect(view.locator(".nbl-logs")).not_to_contain_text("hello from 1")
    view.get_by_label("Peak learning rate").fill("0.025")
    view.get_by_label("Peak learning rate").press("Enter")
    expect(view.locator(".nbl-caption").nth(1)).to_have_text("lr0.025")
    press(view, "Stacks")
    expect(view.locator(".nbl-reply")).to_contain_text("Stack of rank")
    press(view, "Stop")
    expect(view.locator(".nbl-state")).to_have_text("stopped")
    assert nblaunch.attach("endless").state == "stopped"

    until(lambda: "endless: stopped" in stored(notebook, 1)["text/plain"])
    image = re.search(r"base64,([^\"]+)", stored(notebook, 1)["text/html"])[1]
    assert b"lr 0.025" in base64.b64decode(image)
    assert all(url.startswith((server.url, "blob:", "data:")) for url in notebook.requests)


def test_a_notebook_saved_in_mid_run_shows_the_job_with_no_kernel(create, server, generate):
    run = generate(HOSTILE)
    notebook = create(f"nblaunch.attach({run.id!r})")
    view = live(notebook.run(1))
    run.print(0, HOSTILE)
    run.summary(falling(), series(HOSTILE, [1.0]), marks=(Mark(5, HOSTILE),))
    expect(view.locator(".nbl-caption b").nth(1)).to_contain_text("<img src=x")
    expect(view.locator(".nbl-logs")).to_contain_text(HOSTILE)
    assert not view.locator("img, script").count()
    until(lambda: "Chart of loss" in stored(notebook, 1)["text/html"])

    signed = notebook.path.read_text()
    for trusted, text in ((True, signed), (False, signed.replace("%load_ext", "%reload_ext"))):
        notebook.close()
        path = server.root / f"trusted-{trusted}.ipynb"
        path.write_text(text)
        notebook = server.open(path)
        cell = notebook.cell(1)
        expect(cell.get_by_alt_text("Chart of loss").first).to_be_visible()
        expect(cell.locator("img").first).to_have_js_property("naturalWidth", 900)
        assert cell.locator("style").count() == trusted
        assert HOSTILE in cell.inner_text()
        assert "widget" not in cell.inner_text()
        assert notebook.page.title() != "owned"


def test_stop_works_while_the_cell_waits(create):
    notebook = create("%%launch --wait --devices cpu\nimport time; print('up'); time.sleep(900)")
    view = live(notebook.start(1))
    expect(view.locator(".nbl-logs")).to_contain_text("0 │ up")
    press(view, "Stop")
    expect(view.locator(".nbl-state")).to_have_text("stopped")


def test_clearing_a_views_output_ends_its_updates(create):
    threads = "import threading; print([t.name for t in threading.enumerate()])"
    notebook = create("nblaunch.jobs()", threads)
    expect(live(notebook.run(1))).to_be_visible()
    expect(notebook.run(2)).to_contain_text("nblaunch-views")
    notebook.clear()
    until(lambda: "nblaunch-views" not in notebook.run(2).inner_text())


def test_the_failure_card_names_the_line_and_resumes(create):
    view = live(create(FRAGILE).run(1))
    card = view.get_by_role("alert")
    expect(card).to_contain_text("ValueError: a bad batch")
    expect(card).to_contain_text('raise ValueError("a bad " + "batch")', use_inner_text=True)
    card.get_by_role("button", name="Resume").dblclick()
    expect(view.locator(".nbl-state")).to_have_text("succeeded")
    expect(view.locator(".nbl-logs")).to_contain_text("went on from 7")
    assert [job.name for job in nblaunch.jobs()].count("fragile") == 2


def test_the_ranks_get_what_was_set_in_the_panel(create):
    notebook = create(PANEL)
    panel = notebook.run(1).locator(".nbl-panel")
    panel.get_by_label("Batch size").press_sequentially("12")
    panel.get_by_label("Schedule").select_option("cosine")
    panel.get_by_label("Ranks per node").fill("2")
    panel.get_by_label("width").fill("16")
    expect(panel.get_by_label("Global batch")).to_have_value("24")
    panel.get_by_label("Global batch").fill("50")
    expect(panel.get_by_role("button", name="Launch")).to_be_disabled()
    press(panel, "Use 48")
    expect(panel.locator(".nbl-launch")).to_contain_text("--batch-size 12 --global-batch-size 48")
    press(panel, "Launch")
    expect(panel.locator(".nbl-logs").last).to_contain_text("0-1 │ got 12 2 cosine 2 16")
    printed(nblaunch.attach("clicked"), "got 12 2 cosine 2 16", times=2)

    panel.get_by_label("Ranks per node").fill("1")
    press(panel, "Launch")
    expect(panel.locator(".nbl-logs").last).to_contain_text("0 │ got 12 4 cosine 1 16")
    until(lambda: "clicked: succeeded (1 CPU rank" in stored(notebook, 1)["text/plain"])


def test_the_table_and_a_comparison_work_in_notebook_7(create, generate):
    slow, fast = (generate(name, options={"lr": lr}) for name, lr in (("slow", 1), ("fast", 2)))
    slow.summary(series("loss", [3.0, 2.5, 2.0]))
    fast.summary(series("loss", [3.0, 1.5, 0.5]))
    notebook = create("nblaunch.jobs()", "nblaunch.compare('slow', 'fast')", app="notebook")
    table = notebook.run(1)
    row = live(table).get_by_role("row", name="slow")
    press(row, "Open")
    expect(table.get_by_role("img", name="Chart of loss, 3 points")).to_be_visible()
    press(row, "Stop")
    until(lambda: slow.run.asked("stop") is not None)
    slow.end("stopped")
    expect(row).to_contain_text("stopped")

    comparison = live(notebook.run(2))
    expect(comparison.get_by_role("row", name="fast")).to_contain_text("best")
    comparison.locator(".u-over").hover()
    expect(comparison.locator(".nbl-tip")).to_have_text("step 1slow 2.5fast 1.5")


def test_charts_and_logs_answer_to_the_user(create, generate):
    run = generate()
    run.summary(series("loss", [4.0, 0.0, 1.0]))
    run.print(0, "\n".join(f"line {n}" for n in range(100)))
    notebook = create(f"nblaunch.attach({run.id!r})")
    view = live(notebook.run(1))

    def hovered():
        view.locator(".u-over").hover()
        return view.locator(".nbl-tip")

    view.get_by_label("Smoothing").fill("0.5")
    expect(hovered()).to_have_text("step 10 smoothed 1.333")
    view.get_by_label("Log scale").check()
    expect(hovered()).to_have_text("step 1–")

    logs = view.locator(".nbl-logs")
    logs.evaluate(SCROLL_UP)
    run.print(0, "newest")
    expect(logs).to_have_class(re.compile("nbl-held"))
    assert "newest" not in logs.inner_text()
    logs.evaluate("logs => logs.scrollTo(0, 0)")
    expect(logs.get_by_text("newest")).to_be_in_viewport()

    notebook.page.emulate_media(color_scheme="dark")
    expect(view).to_have_css("color", "rgba(255, 255, 255, 0.87)")
    notebook.page.set_viewport_size({"width": 700, "height": 900})
    until(lambda: view.evaluate("view => view.scrollWidth <= view.clientWidth"))

    notebook.restart()
    expect(view.get_by_role("button", name="Stop")).to_be_hidden()
