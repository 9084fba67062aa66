"""The panel in Chromium, key by key."""

import pytest

import nblaunch
from tests.client.test_batch_search import READS
from tests.support import until
from tests.views.browsing import press, type_into

expect = pytest.importorskip("playwright.sync_api").expect

LINE = "%%launch --panel --as p --devices cpu --name {name} --batch-size 64 --lr 0.1 --set decay=0"
BODY = """
cfg = nblaunch.config()
for step in range(5):
    nblaunch.log(step=step, loss=cfg.lr / (step + 1))
print("got", cfg.global_batch_size, cfg.lr, cfg.params["decay"])"""
BUSY = "import os, time\nwhile not os.path.exists('typed'): time.sleep(0.05)"


def open_panel(create, name, *more):
    setup = f"%load_ext nblaunch\nimport nblaunch\nname = {name!r}"
    notebook = create(LINE + BODY, *more, setup=setup)
    return notebook, shown(notebook.run(1))


def shown(cell):
    expect(cell.get_by_role("button", name="Copy")).to_be_visible()
    return cell.locator(".nbl-panel")


def test_what_is_typed_is_what_launches(create):
    notebook, panel = open_panel(create, "typed")
    keyboard, launch = notebook.page.keyboard, panel.get_by_role("button", name="Launch")
    for label, keys, message in (
        ("decay", "0,3", "takes a number"),
        ("Peak LR", "0,001", "--lr takes"),
    ):
        type_into(panel.get_by_label(label), keys)
        expect(panel.locator(".nbl-error").filter(has_text=message)).to_contain_text(keys)
        expect(launch).to_be_disabled()
    assert "--lr 0" not in panel.locator(".nbl-launch").inner_text()
    type_into(panel.get_by_label("Peak LR"), "")
    expect(panel.locator(".nbl-error").first).to_contain_text("The code reads cfg.lr")
    keyboard.type("3e-4")
    panel.get_by_label("Global batch").click()
    keyboard.type("128")
    type_into(panel.get_by_label("decay"), "0.01")
    press(panel, "Launch")
    expect(panel.locator(".nbl-logs:not(:empty)")).to_contain_text("got 128 0.0003 0.01")


def test_keys_and_a_click_during_another_cell_launch_the_whole_text(create, server):
    notebook, panel = open_panel(create, "late", BUSY)
    notebook.start(2)
    notebook.wait_until_busy()
    type_into(panel.get_by_label("decay"), "0.125")
    press(panel, "Launch")
    expect(panel.locator(".nbl-wait-note")).to_contain_text("running a cell")
    (server.root / "typed").touch()
    expect(panel.locator(".nbl-logs:not(:empty)")).to_contain_text("got 64 0.1 0.125")


def test_choices_and_runs_belong_to_the_cell(create):
    notebook, panel = open_panel(create, "kept")
    for rate in ("0.5", "0.25"):
        type_into(panel.get_by_label("Peak LR"), rate)
        press(panel, "Launch")
        expect(panel.locator(".nbl-logs").filter(has_text=f"got 64 {rate} 0")).to_be_visible()
    notebook.reload()
    expect(shown(notebook.cell(1)).get_by_label("Peak LR")).to_have_value("0.25")

    notebook.restart()
    notes = panel.locator(".nbl-stale-note").locator("visible=true")
    expect(notes).to_have_count(1)
    expect(notes).to_contain_text("Run its cell again")
    notebook.run(0)
    panel = shown(notebook.run(1))
    expect(panel.locator(".nbl-launch")).to_contain_text("are restored: --lr 0.25")
    history = panel.locator(".nbl-history")
    expect(history.get_by_role("img", name="Chart of loss, 5 points")).to_be_visible()
    press(history.get_by_role("row", name="0.5 "), "Use these settings")
    expect(panel.get_by_label("Peak LR")).to_have_value("0.5")
    press(panel, "Use the cell's values")
    expect(panel.get_by_label("Peak LR")).to_have_value("0.1")


def test_choices_go_into_the_cells_line_and_a_copy_runs(create):
    notebook, panel = open_panel(create, "copied", "")
    for steps in ("5", "7"):
        type_into(panel.get_by_label("Steps"), steps)
        expect(panel.locator(".nbl-launch")).to_contain_text(f"cell: --steps {steps}")
        press(panel, "Put in the cell")
        assert notebook.save().cells[1].source == f"{LINE} --steps {steps}{BODY}"
    press(panel, "Copy")
    notebook.page.locator(".CodeMirror, .cm-content").last.click()
    notebook.page.keyboard.press("Control+v")
    until(lambda: notebook.save().cells[2].source)
    expect(notebook.run(2).locator(".nbl-logs")).to_contain_text("got 64 0.1 0")
    assert nblaunch.attach("copied").plan.steps == 7


def test_nothing_is_cut_in_a_narrow_page(create):
    notebook, panel = open_panel(create, "narrow")
    notebook.page.set_viewport_size({"width": 450, "height": 900})  # 700, less a sidebar
    cut = """panel => [panel, ...panel.querySelectorAll("label, button, select")]
        .filter((each) => each.scrollWidth > each.clientWidth + 1)
        .map((each) => each.textContent)"""
    until(lambda: panel.bounding_box()["width"] < 450)
    until(lambda: panel.evaluate(cut) == [])


def test_the_estimates_bar_follows_the_batch_size_and_a_fix_makes_it_fit(create):
    notebook = create(f"%%launch --panel -n 1 --batch-size 8 --device-memory 6MiB{READS}")
    panel = shown(notebook.run(1))
    press(panel, "Estimate")
    memory = panel.locator(".nbl-estimate")
    expect(memory).to_contain_text("does not fit")
    memory.get_by_role("button", name="Use batch size 4 with accumulation 2").click()
    expect(panel.get_by_label("Global batch")).to_have_value("8")
    expect(memory.locator(".nbl-succeeded")).to_have_text("fits")
    expect(memory.get_by_role("button", name="Estimate")).to_be_visible()
    type_into(panel.get_by_label("Global batch"), "")
    type_into(panel.get_by_label("Batch size"), "3")
    expect(memory).to_contain_text("interpolated from batch sizes 2 and 8")
    # In one call on the panel, since each draw replaces the bar. An empty field has none.
    share = """panel => panel.querySelector(".nbl-estimate div.nbl-activations")?.offsetWidth
        / panel.querySelector(".nbl-estimate .nbl-memory")?.offsetWidth"""
    until(lambda: panel.evaluate(share) == pytest.approx(0.5, abs=0.02))
