"""Speed, peak memory and profiles in a job's view."""

from dataclasses import replace

import pytest

from nblaunch.diagnosis.peak_flops import peak_flops
from nblaunch.spec.estimate import Estimate
from nblaunch.store.timing import PeakMemory, RankTiming, StepTime
from nblaunch.system.files import write_record
from nblaunch.views.monitor import Monitor
from nblaunch.views.text import describe
from tests.cells import start_cell
from tests.speed import loop
from tests.support import until
from tests.views.browsing import live, stored
from tests.views.browsing import press as click
from tests.views.pages import page, press

STEP = StepTime(step=0.5, data=0.01, optimizer=0.04, communication=0.05)
ESTIMATE = Estimate(parts={}, flops_per_step=int(78e12), batch_size=4, world_size=2)


def timed(run, ranks=2, dp=None, card="NVIDIA A100-SXM4-80GB", slow=None, **changes):
    run.run.timing(0).parent.mkdir(exist_ok=True)
    for rank in range(ranks):
        run.event(rank, "observation", world_size=ranks, dp=dp or ranks, batch_size=4, grad_accum=1)
        step = STEP if slow in (None, rank) else replace(STEP, communication=0.3)
        memory = PeakMemory((rank + 1) * 2**30, "allocated")
        timing = RankTiming(
            steps=50, median=step, mean=step, halves=(step, step), samples=4, tokens=4096, card=card
        )
        write_record(run.run.timing(rank), replace(timing, memory=memory, **changes))
    return run


@pytest.mark.usefixtures("manual_ticks")
class TestAGeneratedJob:
    def test_has_its_throughput_and_peak_in_the_head_and_the_split_below(self, generate):
        run = timed(generate())
        write_record(run.run.estimate_file, ESTIMATE)
        monitor = Monitor(run.job)
        for text in (page(monitor, "head").text, describe(run.job)):
            for fact in ("16,400 tokens/s", "FLOP utilisation 50.0%", "peak memory 2.00 GiB"):
                assert fact in text
        details = page(monitor, "details").text
        assert "samples/s 16" in details and "TFLOP/s a rank 156" in details
        assert "1  500 ms 10 ms 40 ms 50 ms 400 ms 2.00 GiB" in details

    def test_counts_a_batch_once_if_ranks_share_it(self, generate):
        run = timed(generate(nproc=4), ranks=4, dp=2, tokens=None)
        assert "throughput 16 samples/s" in describe(run.job)

    @pytest.mark.parametrize(
        ("card", "changes"),
        [
            ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", {}),
            ("", {}),
            ("Tesla T4", {}),  # it would be above the peak
            ("NVIDIA H200", {"batch_size": 8}),
            ("NVIDIA H200", {"flops_per_step": None}),
        ],
    )
    def test_has_no_utilisation_unless_the_flops_and_the_peak_are_known(
        self, generate, card, changes
    ):
        run = timed(generate(), card=card)
        write_record(run.run.estimate_file, replace(ESTIMATE, **changes))
        assert "utilisation" not in page(Monitor(run.job)).text

    def test_shows_the_slow_one_among_many_ranks(self, generate):
        monitor = Monitor(timed(generate(nproc=200), ranks=200, slow=117).job)
        assert "Rank 117 holds up the others" in page(monitor, "notices").text
        details = page(monitor, "details")
        assert " 117 " in details.text and len(details.all("tr")) == 17

    def test_can_be_profiled_only_while_it_trains(self, generate):
        run = generate()
        assert "profile" not in page(Monitor(run.job)).actions
        assert "Speed" not in page(Monitor(run.job)).text
        assert "profile" in page(Monitor(timed(run).job)).actions
        assert "profile" not in page(Monitor(run.end().job)).actions


def test_a_card_is_not_taken_for_one_with_a_similar_name():
    cards = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA L40S", "NVIDIA L4", "NVIDIA A10G"
    assert list(map(peak_flops, cards)) == [989e12, 756e12, 362e12, 121e12, None]
    assert peak_flops("NVIDIA GeForce RTX 4090 Laptop GPU") is None


@pytest.mark.usefixtures("manual_ticks")
def test_the_button_shows_a_profile():
    job = start_cell(loop(batches=10_000, forward=0.02))
    until(lambda: job.timing()["step"].notna().all() and len(job.timing()))
    monitor = Monitor(job)
    press(monitor, "profile")
    reply = page(monitor, "reply")
    for text in ("the mean of 5 steps on 2 ranks", "Communication", "aten::", str(job.dir)):
        assert text in reply.text


def test_in_a_browser_a_slow_loader_is_found_and_profiled(create):
    expect = pytest.importorskip("playwright.sync_api").expect
    cell = loop(batches=10_000, data="0.1 * rank", forward=0.04, optimizer=0.01)
    notebook = create(f"%%launch -n 2 --devices cpu --as job{cell}", "job.profile(steps=2)")
    view = live(notebook.run(1))
    expect(view.locator(".nbl-notices")).to_contain_text("Rank 1 holds up the others")
    view.get_by_text("Speed", exact=True).click()
    expect(view.locator(".nbl-details .nbl-part-data").last).to_be_visible()
    click(view, "Profile")
    expect(view.locator(".nbl-reply")).to_contain_text("the mean of 5 steps on 2 ranks")
    expect(notebook.run(2)).to_contain_text("the mean of 2 steps on 2 ranks")
    assert "communication" in stored(notebook, 2)["text/plain"]
