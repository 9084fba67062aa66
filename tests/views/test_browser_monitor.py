"""A long job's output, its charts and what it displays, in Chromium."""

import re
from dataclasses import replace

import pytest

from tests.support import until
from tests.views.browsing import drag, hover, live, points, press, stored, type_into
from tests.views.generated import series

expect = pytest.importorskip("playwright.sync_api").expect

SHOWING = """\
%%launch --devices cpu --wait
import matplotlib.pyplot as plt, pandas as pd
from IPython.display import HTML
nblaunch.log(step=4, loss=1, sample="once upon a time")
plt.plot([1, 2])
plt.show()
display(pd.DataFrame({"word": ["cell"]}))
display(HTML("<i>slanted</i><img src=x onerror='document.title=1'>"))
"""


def show(create, run):
    notebook = create(f"nblaunch.attach({run.id!r})")
    return notebook, live(notebook.run(1))


def top_line(logs):
    script = """logs => [...logs.querySelectorAll("pre > span")].find((row) => {
        const [own, view] = [row, logs].map((each) => each.getBoundingClientRect());
        return own.bottom > view.top && own.top < view.bottom;
    })?.textContent"""
    return int(text.split()[-1]) if (text := logs.evaluate(script)) else None


def test_a_million_lines_are_scrolled_and_searched(create, generate):
    run = generate()
    lines = [f"line {n}" for n in range(1, 1_000_001)]
    lines[700_000], lines[800_000] = "UserWarning: slow", "ValueError: bad"
    run.print(0, "\n".join(lines))
    notebook, view = show(create, run)
    logs, keyboard = view.locator(".nbl-logs"), notebook.page.keyboard
    expect(view.locator(".nbl-footer")).to_have_text(f"1,000,000 lines in {run.run.log('rank-0')}")

    logs.hover()
    for _ in range(6):  # past the lines that the page began with
        before = until(lambda: top_line(logs))
        notebook.page.mouse.wheel(0, -1000)
        until(lambda before=before: (top_line(logs) or before) < before - 50)
        assert top_line(logs) in (None, *range(before - 150, before - 50))
    logs.focus()
    keyboard.press("Home")
    expect(logs.get_by_text(re.compile(r"line 13\s*$"))).to_be_in_viewport()

    current, status = logs.locator("[aria-current]"), view.locator(".nbl-search [role=status]")
    type_into(view.get_by_label("Search the output"), "Line 54321")
    expect(status).to_have_text("match 1 of 11")
    for key, number, line in (("Enter", 2, 543210), ("Shift+Enter", 1, 54321)):
        keyboard.press(key)
        expect(status).to_have_text(f"match {number} of 11")
        expect(current).to_have_text(f"0 │ line {line}")
        expect(current.locator("mark")).to_be_in_viewport()
    for kind, text in (("error", "ValueError: bad"), ("warning", "UserWarning: slow")):
        press(view, f"First {kind}")
        expect(current.filter(has_text=text)).to_be_in_viewport()
    press(view, "Go to the end")
    run.print(0, "the newest")
    expect(logs.get_by_text("the newest")).to_be_in_viewport()


def test_a_long_curve_is_smoothed_and_zoomed_by_its_real_points(create, generate):
    run = generate()
    for rank in (0, 1):
        run.log(rank, [{"loss": (5 if step % 10 == 0 else 0) + rank} for step in range(30_000)])
    notebook, view = show(create, run.end())
    chart, keyboard = view.locator(".nbl-chart").first, notebook.page.keyboard
    view.get_by_label("Smoothing").focus()
    keyboard.press("End")
    until(lambda: "smoothed" in hover(chart).inner_text())
    assert float(hover(chart).inner_text().split()[-1]) == pytest.approx(1, abs=0.03)

    drag(chart, 0.5, 0.52)
    until(lambda: 550 < points(view) < 650)
    for label in ("Log scale", "By rank"):
        view.get_by_label(label).focus()
        keyboard.press("Space")
    tip = until(lambda: "rank 1" in (text := hover(chart, 0.3).inner_text()) and text)
    step, first, second = re.findall(r"(?:step|rank \d) ([\d,]+)", tip)
    step = int(step.replace(",", ""))
    assert 15_150 < step < 15_210
    assert (int(first), int(second)) == ((0, 1) if step % 10 else (5, 6))

    view.get_by_label("X axis").focus()
    keyboard.type("ti")
    until(lambda: re.match(r"4:(09|10):\d\d · step 1[45],\d{3}", hover(chart).inner_text()))


def test_hover_in_a_comparison_names_the_step_of_each_value(create, generate):
    dense, sparse = generate("dense"), generate("sparse")
    dense.summary(series("loss", [3.0, 2.5, 2.0]))
    sparse.summary(replace(series("loss", [4.0, 1.0]), steps=[0, 2]))
    view = live(create("nblaunch.compare('dense', 'sparse')").run(1))
    view.get_by_label("Smoothing").fill("0.5")
    tip = hover(view.locator(".nbl-chart"))
    expect(tip).to_have_text("step 1dense 2.5 smoothed 2.667sparse 4 at step 0 smoothed 4")


def test_many_metrics_are_found_and_enlarged(create, generate):
    run = generate()
    name = "gradients/model.decoder.layers.{}.self_attention.output_projection.weight"
    run.log(0, [dict.fromkeys(["loss", "val/a", "val/b", *map(name.format, range(40))], 1.0)] * 3)
    _, view = show(create, run)
    titles = view.locator(".nbl-caption b")
    press(view, "val (2)")
    expect(titles).to_have_text(["val/a", "val/b"])
    press(view, "val (2)")
    type_into(view.get_by_label("Filter the metrics"), "layers.3")
    expect(titles).to_have_text([name.format(n) for n in (3, *range(30, 40))])
    assert titles.last.evaluate("title => title.scrollWidth <= title.clientWidth")
    press(view, f"Enlarge {name.format(39)}")
    share = """view => [...view.querySelectorAll(".nbl-plot")].at(-1)
        .querySelector("canvas")?.offsetWidth / view.offsetWidth"""
    until(lambda: view.evaluate(share) > 0.9)


def test_what_a_rank_displays_is_in_the_view_and_the_saved_notebook(create):
    pytest.importorskip("matplotlib")
    notebook = create(SHOWING)
    outputs = live(notebook.run(1)).locator(".nbl-outputs")
    expect(outputs).to_contain_text("step 4 · sample · rank 0once upon a time")
    until(lambda: outputs.locator("img").first.evaluate("image => image.naturalWidth > 100"))
    expect(outputs.get_by_role("cell", name="cell")).to_be_visible()
    expect(outputs.locator("i")).to_have_text("slanted")
    saved = stored(notebook, 1)["text/html"]
    assert all(part in saved for part in ("once upon", "image/png", "<td>cell", "<i>slanted"))
    assert notebook.page.title() != "1"


def test_an_opened_job_and_a_tables_buttons_are_in_sight(create, generate):
    for n in range(20):
        options = {"lr": n + 1, "params": {f"a_long_name_{k}": n for k in range(6)}}
        generate(f"job{n}", options=options).summary(series("loss", [n + 0.5]))
    notebook = create("nblaunch.compare(nblaunch.jobs()[:20])")
    notebook.page.set_viewport_size({"width": 700, "height": 600})
    cell = notebook.run(1)
    row = cell.get_by_role("row", name="job19")
    row.evaluate("row => row.scrollIntoView({inline: 'start'})")
    for part in (row.get_by_text("19.5"), row.get_by_role("button", name="Open")):
        expect(part).to_be_in_viewport(ratio=0.9)
    press(row, "Open")
    expect(cell.locator(".nbl-live").nth(1).locator(".nbl-title")).to_be_in_viewport()
