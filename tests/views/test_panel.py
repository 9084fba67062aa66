import shlex
from dataclasses import replace

import ipywidgets as w
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nblaunch
from nblaunch.client.drafts import Draft
from nblaunch.client.launching import draft_of
from nblaunch.engines.flags import launcher_arity
from nblaunch.planning.machine import Gpu
from nblaunch.spec.line import read_line
from nblaunch.spec.options import MAGICS, OPTIONS
from nblaunch.spec.schedules import SCHEDULES, Schedule
from nblaunch.views.controls import LABELS
from nblaunch.views.panel import Panel
from tests.support import write
from tests.views.pages import Page, curves

pytestmark = pytest.mark.usefixtures("by_hand")


def train():
    pass


def panel(**options):
    return nblaunch.panel(train, **{"nproc": 2, "devices": "cpu", **options})


def widgets(root, kind=w.Widget):
    if isinstance(root, kind):
        yield root
    for child in getattr(root, "children", ()):
        yield from widgets(child, kind)


def control(root, label):
    return next(c for c in widgets(root) if getattr(c, "description", "").startswith(label))


def values(root, *labels):
    return [control(root, label).value for label in labels]


def text(root):
    heads = (getattr(c, slot, "") for c in widgets(root) for slot in ("head", "notices"))
    return Page(*(html.value for html in widgets(root, w.HTML)), *heads).text


def row_of(root, label):
    return next(box for box in widgets(root, w.Box) if control(root, label) in box.children)


def options_of(line):
    return read_line(shlex.split(line)[1:], MAGICS, launcher_arity).options


BATCH = "Batch size", "Accumulation", "Global batch"


def test_the_batch_numbers_are_linked():
    p = panel(batch_size=8, seq_len=128)
    assert values(p, *BATCH) == ["8", "1", "16"]
    control(p, "Global batch").value = "64"
    assert values(p, *BATCH) == ["8", "4", "64"]
    control(p, "Batch size").value = "16"
    assert values(p, *BATCH) == ["16", "2", "64"]
    control(p, "Accumulation").value = "3"
    assert values(p, *BATCH) == ["16", "3", "96"]
    control(p, "Ranks per node").value = "1"
    assert "16 × 3 × dp 1 = 48 samples, 6,144 tokens a step" in text(p)


def test_steps_and_tokens_give_way_to_each_other():
    p = panel(batch_size=5, seq_len=100, steps=10)
    control(p, "Tokens").value = "1M"
    assert values(p, "Steps", "Tokens") == ["1000", "1M"]


def test_what_is_being_typed_is_left_alone():
    p = panel(batch_size=8)
    control(p, "Peak LR").value = "3e-4"
    control(p, "Accumulation").value = ""
    assert values(p, "Peak LR", "Accumulation") == ["3e-4", ""]
    assert control(p, "Accumulation").placeholder == "1"


def test_a_problem_lies_beside_its_control_and_one_click_fixes_it():
    p = panel(batch_size=8)
    control(p, "Global batch").value = "60"
    assert "Global batch 60 does not divide" in text(row_of(p, "Global batch"))
    assert "nbl-invalid" in control(p, "Global batch")._dom_classes
    assert control(p, "Launch").disabled
    control(p, "Use 64").click()
    assert values(p, *BATCH) == ["8", "4", "64"]
    assert "does not divide" not in text(p)
    assert not control(p, "Launch").disabled


def test_text_that_is_no_value_keeps_launch_off_until_it_is_mended():
    p = panel(no_check=True)
    control(p, "Warm-up").value = "<b>soon"
    control(p, "Steps").value = "100"
    assert "not '<b>soon'" in text(row_of(p, "Warm-up"))
    p.launch()
    assert (p.job, control(p, "Launch").disabled) == (None, True)
    control(p, "Warm-up").value = "10%"
    assert not control(p, "Launch").disabled


@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_curve_is_the_schedule(kind):
    p = panel(lr=0.1, min_lr=0.01, warmup="10%", steps=50)
    control(p, "Schedule").value = kind
    drawn = next(curves(c) for c in widgets(p) if getattr(c, "charts", None))
    assert drawn == [[Schedule(kind, 0.1, 0.01, 5, 50).lr(step) for step in range(51)]]


def test_the_picture_says_which_rank_does_what():
    p = panel(nproc=8, tp=2, pp=2)
    cells = Page(*(html.value for html in widgets(p, w.HTML))).all("div")
    assert "Rank 6: pp 1, dp 1, tp 0" in [cell.get("title") for cell in cells]


def test_each_own_value_has_a_control_of_its_type():
    params = {"layers": 4, "dropout": 0.1, "tie": True, "act": "gelu", "dims": [1, 2]}
    p = panel(params=params)
    kinds = [w.IntText, w.FloatText, w.Checkbox, w.Text, w.Text]
    assert [type(control(p, name)) for name in params] == kinds
    for name, value in zip(params, (8, 1.0, False, "12", "[3,"), strict=True):
        control(p, name).value = value
    assert "dims takes JSON" in text(p)
    control(p, "dims").value = "[3]"
    changed = {"layers": 8, "dropout": 1.0, "tie": False, "act": "12", "dims": [3]}
    assert repr(options_of(p.line).params) == repr(changed)


def test_gpus_are_ticked_with_their_free_memory(monkeypatch):
    gpus = [
        Gpu(index=n, id=str(n), name="H100", total_bytes=80 << 30, free_bytes=70 << 30)
        for n in (0, 1)
    ]
    monkeypatch.setattr(Draft, "gpus", lambda _: gpus)
    p = panel(devices=None)
    assert control(p, "GPU 1").description == "GPU 1 · H100 · 70.0 GiB free of 80.0 GiB"
    for label, devices in (("GPU 0", (1,)), ("GPU 1", "cpu")):
        control(p, label).value = False
        assert options_of(p.line).devices == devices


def test_no_secret_reaches_a_widget():
    secret = "correct-horse-battery"
    p = panel(env={"HF_TOKEN": secret}, params={"api_key": secret})
    assert secret not in repr(p) + repr([widget.get_state() for widget in widgets(p)])


def test_a_command_fills_the_panel_and_only_edits_become_options():
    write("train.py", "")
    flags = "--per_device_train_batch_size 4 --learning_rate 1e-5"
    p = nblaunch.panel(f"torchrun --nproc-per-node 2 train.py {flags}")
    assert values(p, "Batch size", "Peak LR", "Ranks per node") == ["4", "1e-05", "2"]
    control(p, "Peak LR").value = "0.002"
    assert p.line == f"%launch --lr 0.002 torchrun --nproc-per-node 2 train.py {flags}"
    assert "--learning_rate: 1e-5 → 0.002" in text(p)


def test_a_launch_that_is_refused_says_why(monkeypatch):
    def refuse(*_):
        raise nblaunch.LaunchError("The lock cannot be sent.")

    monkeypatch.setattr(Draft, "launch", refuse)
    monkeypatch.setattr(Draft, "notice", "The lines before the call have run.")
    p = panel()
    control(p, "Launch").click()
    assert "The lock cannot be sent." in text(p)
    assert "The lines before the call have run." in text(p)
    assert not control(p, "Launch").disabled


def test_a_double_click_launches_one_job_and_an_edit_another(monkeypatch, generate):
    launched = []
    monkeypatch.setattr(Draft, "launch", lambda _, o: launched.append(o.lr) or generate().job)
    monkeypatch.setattr("nblaunch.views.panel.DOUBLE_CLICK", 600)
    p = panel(lr=1)
    for lr in ("1", "1", "2"):
        control(p, "Peak LR").value = lr
        control(p, "Launch").click()
    assert launched == [1, 2]
    assert p.job == nblaunch.jobs()[0]


COUNTS, RATES = st.integers(1, 10**12), st.floats(0, 10)
CHOICES = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("batch_size", "global_batch_size", "seq_len", "steps"), COUNTS),
        **dict.fromkeys(("nproc", "nnodes", "tp", "pp", "cp", "ep"), st.integers(1, 8)),
        **{n: st.sampled_from(OPTIONS[n].kind.choices) for n in LABELS if OPTIONS[n].kind.choices},
        "lr": RATES,
        "min_lr": RATES,
        "epochs": st.floats(0.1, 100),
        "warmup": st.integers(0, 10**6) | st.floats(0.001, 0.999) | st.just("1B-tokens"),
    },
)
PARAMS = st.dictionaries(
    st.sampled_from(["a", "b.c"]),
    st.none() | st.booleans() | st.integers() | RATES | st.text(max_size=6) | st.lists(RATES),
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
@given(CHOICES, PARAMS)
def test_line_to_panel_to_line(choices, params):
    draft = draft_of(train, (), {"params": params})
    typed = Panel(draft)
    for name, value in choices.items():
        field = control(typed, LABELS[name])
        field.value = ""  # a value that equals the derived one would be no edit
        field.value = OPTIONS[name].kind.write(OPTIONS[name].read(value))
    options = options_of(typed.line)
    assert options == draft.spec.options.updated(choices)
    assert Panel(Draft(replace(draft.spec, options=options))).line == typed.line
