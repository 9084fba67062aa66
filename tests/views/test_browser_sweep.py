"""A sweep's view, and its row in the table of jobs, in Chromium."""

import pytest

from nblaunch.store.requests import STOP
from tests.support import until
from tests.views.browsing import live, stored
from tests.views.generated import GeneratedSweep

expect = pytest.importorskip("playwright.sync_api").expect


def test_a_sweep_is_followed_unfolded_and_stopped_by_keyboard(create, generate):
    search = GeneratedSweep(generate, ("lr", "act"), planned=30)
    for n in range(21):
        search.add("pruned" if n % 3 else "succeeded", [3, 2 + n], lr=2.0**-n, act=f"a{n % 2}")
    notebook = create(f"nblaunch.attach({search.id!r})", "nblaunch.jobs()")
    notebook.page.set_viewport_size({"width": 700, "height": 900})
    view, keyboard = live(notebook.run(1)), notebook.page.keyboard
    expect(view.locator(".nbl-winner")).to_contain_text("loss 2")
    search.add("succeeded", [3, 0.25], lr=0.75, act="new")
    expect(view.locator(".nbl-winner")).to_contain_text("lr 0.75 act new loss 0.25")
    drawn = "view => [...view.querySelectorAll('.nbl-plots img')].map(i => i.naturalWidth > 0)"
    until(lambda: view.evaluate(drawn) == [True] * 3)
    assert view.evaluate("view => view.scrollWidth <= view.clientWidth")
    view.get_by_role("button", name="Next").focus()
    keyboard.press("Enter")
    expect(view.get_by_text("21 to 22 of 22")).to_be_visible()
    expect(view.get_by_role("button", name="Next")).to_be_focused()

    table = live(notebook.run(2))
    toggle = table.get_by_role("button", name="search", exact=True)
    toggle.focus()
    keyboard.press("Space")
    expect(toggle).to_have_attribute("aria-expanded", "true")
    expect(table.locator(".nbl-pruned").first).to_have_text("pruned")

    view.get_by_role("button", name="Stop all").focus()
    keyboard.press("Enter")
    until(lambda: STOP.is_made(search.folder))
    search.end("stopped")
    until(lambda: "search: stopped" in stored(notebook, 1)["text/plain"])
