import pytest

from nblaunch.views.markup import join
from nblaunch.views.monitor import Monitor
from nblaunch.views.outputs import PAGE_BYTES
from tests.views.generated import HOSTILE
from tests.views.pages import Page, page, press

pytestmark = pytest.mark.usefixtures("manual_ticks")

TOKEN = "hf_" + "a1B2" * 8


def both(monitor):
    return page(monitor, "outputs"), Page(join(monitor.static_content()[0]))


def test_the_newest_are_shown_by_step_and_older_ones_on_request(generate):
    run = generate()
    for step in range(14):
        for rank in (0, 1):
            run.display(rank, step, {"text/plain": f"sample {step}."}, "story")
    monitor = Monitor(run.job)
    for shown in both(monitor):
        assert "9–14 of 14" in shown.text
        assert "step 13 · story · ranks 0-1sample 13." in shown.text
        assert "sample 7." not in shown.text
    for button, place in ((0, "3–8"), (0, "1–2"), (1, "3–8"), (1, "9–14")):
        press(monitor, "outputs", button)
        assert f"{place} of 14" in page(monitor, "outputs").text
    assert len(run.job.outputs()) == 28


@pytest.mark.parametrize(
    "data",
    [
        {"text/html": f"{HOSTILE} {TOKEN}"},
        {"text/html": '<a href="javascript:alert(1)" data-action="stop">x</a><iframe></iframe>'},
        {"text/html": '<p style="position: fixed">x<img src="http://example.org/a.png"></p>'},
        {"text/html": "<style>* { color: red }</style><svg onload=alert(1)></svg>"},
        {"image/svg+xml": "<svg onload=alert(1)><script>alert(1)</script></svg>"},
        {"image/png": '" onerror="alert(1)', "text/plain": f"{HOSTILE} {TOKEN}"},
        {"application/javascript": "alert(1)", "text/html": ["no", "text"]},
    ],
)
def test_nothing_in_an_output_can_run_or_load_a_file(generate, data):
    run = generate()
    run.display(0, 1, data, HOSTILE)
    monitor = Monitor(run.job)
    assert TOKEN not in monitor.widget.outputs + str(run.job.outputs()[0].data)
    for name, attributes in page(monitor, "outputs").elements:
        assert name in ("div", "span", "b", "p", "pre", "img", "a")
        assert attributes.keys() <= {"class", "data-key", "src", "alt", "style", "rel", "target"}
        assert attributes.get("src", "data:image/").startswith("data:image/")
        assert not attributes.get("style")


def test_floods_and_huge_outputs_leave_the_view_small(generate):
    run = generate()
    for step in range(5000):
        run.display(0, step, {"text/plain": "word " * 100})
    run.display(0, 5000, {"text/plain": "x" * 100_000})
    run.display(0, 5001, {"image/png": "A" * 2 * PAGE_BYTES})
    monitor = Monitor(run.job)
    assert len(monitor.widget.outputs) < 10_000
    assert "4.00 MiB is too much to show" in page(monitor, "outputs").text
    assert len(run.job.outputs()) == 5002


def test_an_entry_waits_for_its_bundle(generate):
    run = generate()
    run.display(0, 1, {"text/plain": "late"})
    data = run.run.output_data(0).read_bytes()
    run.run.output_data(0).write_bytes(data[:5])
    monitor = Monitor(run.job)
    assert (monitor.widget.outputs, run.job.outputs()) == ("", [])
    run.run.output_data(0).write_bytes(data)
    monitor.tick()
    assert "late" in monitor.widget.outputs
