"""The panel's Memory section. A formula stands for the estimate's process, to keep them quick."""

import threading

import ipywidgets as w
import pytest

import nblaunch
from nblaunch.client.estimating import EstimateCancelled
from nblaunch.spec.estimate import Estimate
from nblaunch.system.files import read_record
from tests.client.test_batch_search import READS, auto
from tests.support import until, write
from tests.views.test_panel import BATCH, control, row_of, text, values, widgets

pytestmark = pytest.mark.usefixtures("manual_ticks")

MIB = 2**20


class Formula:
    """100 MiB of weights, which FSDP shards, and 10 MiB for a sample, which bf16 halves."""

    def __init__(self):
        self.calls, self.accumulates, self.error = [], True, None
        self.may_end = threading.Event()
        self.may_end.set()

    def __call__(self, submission, options, cancel):
        plan = submission.plan(options)
        self.calls.append(plan.batch_size)
        until(lambda: self.may_end.is_set() or cancel.is_set())
        if cancel.is_set() or self.error:
            raise self.error or EstimateCancelled("The estimate was cancelled.")
        accum = plan.grad_accum if self.accumulates else 1
        weights = 100 * MIB // (plan.dp if options.strategy == "fsdp" else 1)
        activations = plan.batch_size * (5 if options.precision == "bf16" else 10) * MIB
        return Estimate(
            parts={"weights": weights, "gradients": MIB * (accum > 1), "activations": activations},
            flops_per_step=10**9 * plan.batch_size * accum,
            device="cpu",
            device_memory=options.device_memory,
            world_size=plan.world_size,
        )


@pytest.fixture
def formula(monkeypatch):
    monkeypatch.setattr("nblaunch.client.known_estimates.estimate_submission", made := Formula())
    return made


def panel(source=READS, **options):
    options = {"nproc": 2, "batch_size": 8, "device_memory": "400MiB", **options}
    return nblaunch.panel(write("train.py", source), **options)


def fixes(p):
    buttons = widgets(row_of(p, "Device memory"), w.Button)
    return [button.description for button in buttons if button.description.startswith("Use")]


def press_estimate(p):
    control(p, "Estimate").click()
    until(lambda: "nblaunch-panel" not in [thread.name for thread in threading.enumerate()])


def test_no_code_runs_until_estimate_is_pressed(formula):
    p = panel()
    control(p, "Batch size").value = "4"
    assert "really happens" in text(p)
    assert formula.calls == []
    press_estimate(p)
    assert "fits 140 MiB of tensors on each rank" in text(p)
    assert "4 GFLOPs" in text(p)


def test_the_panel_can_be_used_while_it_estimates_and_cancel_ends_that(formula):
    formula.may_end.clear()
    p = panel()
    control(p, "Estimate").click()
    until(lambda: formula.calls)
    control(p, "Global batch").value = "64"
    assert values(p, *BATCH) == ["8", "4", "64"]
    assert "Estimating" in text(p)
    control(p, "Cancel").click()
    until(lambda: "Estimating" not in text(p))
    assert control(p, "Estimate") and "cancelled" not in text(p)
    assert formula.calls == [8]


def test_the_bar_follows_the_batch_size_and_the_memory_with_no_new_estimate(formula):
    p = panel()
    p.estimate()
    assert formula.calls == [8, 2, 32]
    control(p, "Batch size").value = "20"
    assert (
        "fits ≈ 300 MiB of tensors on each rank · interpolated from batch sizes 8 and 32" in text(p)
    )
    assert "FLOPs" not in text(p)
    control(p, "Batch size").value = "40"
    assert "does not fit ≈ 500 MiB of tensors on each rank · extrapolated" in text(p)
    assert "needs about 500 MiB, and a device has 400 MiB. Estimate looks for" in text(p)
    assert not control(p, "Launch").disabled
    control(p, "Device memory").value = "1 GiB"
    control(p, "Peak LR").value = "0.1"
    assert "fits ≈ 500 MiB" in text(p)
    control(p, "Batch size").value = "65"  # too far for a line to be trusted
    assert "the memory is not known" in text(p)
    assert formula.calls == [8, 2, 32]


def test_with_a_global_batch_it_follows_the_sizes_that_accumulate(formula):
    p = panel(global_batch_size=48, batch_size=24)
    p.estimate()
    control(p, "Batch size").value = "6"
    assert "≈ 161 MiB of tensors on each rank · interpolated from batch sizes 2 and 12" in text(p)


@pytest.mark.parametrize(
    ("label", "value", "before"),
    [("Precision", "bf16", ""), ("Ranks per node", "1", "2"), ("Accumulation", "2", "")],
)
def test_after_another_setting_has_changed_the_memory_is_unknown(formula, label, value, before):
    p = panel()
    p.estimate()
    control(p, label).value = value
    assert "A setting has changed" in text(p)
    assert "MiB of tensors" not in text(p)
    control(p, label).value = before
    assert "fits 180 MiB" in text(p)


def test_an_estimate_holds_for_a_new_panel_until_the_code_changes(formula):
    panel().estimate()
    p = panel()
    assert "fits 180 MiB" in text(p)
    write("train.py", READS.replace("256", "512"))
    control(p, "Batch size").value = "2"
    assert "The code has changed" in text(p)
    assert "MiB of tensors" not in text(p)


def test_each_fix_was_estimated_to_fit_and_keeps_the_global_batch(formula):
    p = panel(batch_size=32)
    p.estimate()
    assert "does not fit 420 MiB" in text(p)
    assert fixes(p) == [
        "Use FSDP (370 MiB)",
        "Use bf16 (260 MiB)",
        "Use batch size 16 with accumulation 2 (261 MiB)",
    ]
    calls = len(formula.calls)
    control(p, "Use batch size").click()
    assert values(p, *BATCH) == ["16", "2", "64"]
    assert "fits 261 MiB" in text(p)
    assert (fixes(p), len(formula.calls)) == ([], calls)


def test_changes_are_combined_only_if_none_is_enough(formula):
    p = panel(device_memory="95MiB")
    p.estimate()
    assert fixes(p) == ["Use FSDP, bf16 (90.0 MiB)"]
    control(p, "Device memory").value = "80MiB"
    assert fixes(p) == []
    p.estimate()
    assert fixes(p) == ["Use FSDP, bf16, batch size 4 with accumulation 2 (71.0 MiB)"]
    control(p, "Device memory").value = "50MiB"
    p.estimate()
    assert "No fix was found" in text(p)


def test_a_smaller_batch_is_no_fix_for_code_that_does_not_accumulate(formula):
    formula.accumulates = False
    p = panel(batch_size=32, nproc=1)
    p.estimate()
    assert fixes(p) == ["Use bf16 (260 MiB)"]


def test_why_there_is_no_estimate_is_shown_as_text(formula):
    formula.error = nblaunch.LaunchError("It cannot follow <b>x.numpy()")
    press_estimate(p := panel())
    assert "It cannot follow <b>x.numpy()" in text(p)
    with pytest.raises(nblaunch.LaunchError, match="cannot follow"):
        p.estimate()


def test_estimate_with_auto_gives_the_largest_that_fits(formula):
    p = panel(batch_size="auto")
    assert values(p, *BATCH) == ["auto", "1", ""]
    assert "which is not set" not in text(p)
    assert p.estimate().peak_bytes == 360 * MIB
    assert "Batch size 26 is the largest that leaves 10% of the memory free" in text(p)


def test_a_job_gets_the_estimate_for_its_settings_and_shows_its_peak_beside_that(formula):
    p = panel(nproc=1, batch_size=2)
    estimate = p.estimate()
    p.launch()
    assert read_record(p.job.wait().run.estimate_file, Estimate) == estimate
    until(lambda: p.job.settled)
    p._pane.tick()
    assert "measured peak of the whole process" in text(p._pane.widget)
    assert not p.job.rerun(batch_size=3).run.estimate_file.exists()  # it is only interpolated
    assert p.job.rerun(lr=0.5).run.estimate_file.exists()


def test_launch_with_auto_searches_in_the_background_and_shows_the_trials(formula, request):
    if request.config.getoption("fast"):
        pytest.skip("starts processes in a thread, from which --fast cannot skip it")
    formula.error = nblaunch.LaunchError("There is no estimate.")
    formula.may_end.clear()
    p = panel(**auto(3, global_batch_size=4))
    control(p, "Launch").click()
    until(lambda: "Estimating batch size 2" in text(p))
    assert control(p, "Launch").disabled
    control(p, "Peak LR").value = "0.5"  # too late for this job
    formula.may_end.set()
    job = until(lambda: p.job)
    assert (job.plan.batch_size, job.plan.grad_accum, job.plan.lr) == (2, 2, None)
    until(lambda: not control(p, "Launch").disabled)
    details = until(lambda: "".join(getattr(each, "details", "") for each in widgets(p)))
    assert "Batch size 2, found by 2 trials" in details
    assert "fits, chosen" in details and "over the limit" in details
