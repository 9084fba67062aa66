import re
import shlex
import sys
from dataclasses import replace

import ipywidgets as w
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nblaunch
from nblaunch.client.submission import Submission, submission_of
from nblaunch.launchers.flags import launcher_arity
from nblaunch.spec.line import read_line
from nblaunch.spec.options import MAGICS, OPTIONS
from nblaunch.spec.schedules import SCHEDULES, Schedule
from nblaunch.system.nvml import Gpu
from nblaunch.views.controls import LABELS
from nblaunch.views.panel import Panel
from tests.cells import submission
from tests.planning.test_routes import LOOP
from tests.support import write
from tests.views.pages import Page, curves, press

pytestmark = pytest.mark.usefixtures("manual_ticks")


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
    """What each control shows: a derived value is a placeholder."""
    controls = (control(root, label) for label in labels)
    return [each.value or getattr(each, "placeholder", "") for each in controls]


def text(root):
    heads = (
        getattr(c, slot, "")
        for c in widgets(root)
        for slot in ("head", "notices", "reply", "controls")
    )
    return Page(*(html.value for html in widgets(root, w.HTML)), *heads).text


def row_of(root, label):
    rows = (box for box in widgets(root, w.Box) if "nbl-inputs" in box._dom_classes)
    return next(row for row in rows if control(root, label) in widgets(row, w.Widget))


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
    assert values(p, "Peak LR", "Accumulation") == ["3e-4", "1"]
    assert control(p, "Accumulation").value == ""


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


def test_text_that_is_no_value_keeps_launch_off_until_it_is_fixed():
    p = panel(no_check=True)
    control(p, "Warm-up").value = "<b>soon"
    control(p, "Steps").value = "100"
    assert "not '<b>soon'" in text(row_of(p, "Warm-up"))
    with pytest.raises(nblaunch.OptionError, match="--warmup takes"):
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


def test_the_rank_map_shows_which_rank_does_what():
    p = panel(nproc=8, tp=2, pp=2)
    cells = Page(*(html.value for html in widgets(p, w.HTML))).all("div")
    assert "Rank 6: pp 1, dp 1, tp 0" in [cell.get("title") for cell in cells]


def test_each_own_value_has_a_control_of_its_type():
    params = {"layers": 4, "dropout": 0.1, "tie": True, "act": "gelu", "dims": [1, 2]}
    p = panel(params=params)
    kinds = [w.Text, w.Text, w.Checkbox, w.Text, w.Text]
    assert [type(control(p, name)) for name in params] == kinds
    for name, value in zip(params, ("8", "1", False, "12", "[3,"), strict=True):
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
    monkeypatch.setattr(Submission, "gpus", lambda _: gpus)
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

    monkeypatch.setattr(Submission, "submit", refuse)
    monkeypatch.setattr(Submission, "notice", "The lines before the call have run.")
    p = panel()
    control(p, "Launch").click()
    assert "The lock cannot be sent." in text(p)
    assert "The lines before the call have run." in text(p)
    assert not control(p, "Launch").disabled


def test_a_double_click_launches_one_job_and_an_edit_another(monkeypatch, generate):
    launched = []
    monkeypatch.setattr(
        "nblaunch.views.panel.launch_job",
        lambda _, o, search: launched.append(o.lr) or generate().job,
    )
    monkeypatch.setattr("nblaunch.views.panel.DOUBLE_CLICK_INTERVAL", 600)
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
    submission = submission_of(train, (), {"params": params})
    typed = Panel(submission)
    for name, value in choices.items():
        field = control(typed, LABELS[name])
        field.value = ""  # in a dropdown, a choice that equals the derived one would be no edit
        field.value = OPTIONS[name].kind.write(OPTIONS[name].read(value))
    options = options_of(typed.line)
    assert options == submission.spec.options.updated(choices)
    assert Panel(Submission(replace(submission.spec, options=options))).line == typed.line


def test_the_panel_starts_from_the_codes_own_values_and_says_how_each_control_reaches_it():
    p = Panel(submission(LOOP))
    assert values(p, "Peak LR", "Batch size", "Epochs", "dropout") == ["0.0003", "16", "3", "0.1"]
    assert "via variable LEARNING_RATE" in text(row_of(p, "Peak LR"))
    assert "may have no effect" in text(row_of(p, "Precision"))
    assert "--lr" not in text(p)
    control(p, "dropout").value = "0.2"
    control(p, "Steps").value = "10"
    assert values(p, "Epochs") == [""]
    assert "--set dropout=0.2" in text(p)
    assert "--set name" not in text(p)


def type_into(root, label, keys):
    for end in range(len(keys) + 1):
        control(root, label).value = keys[:end]


@pytest.mark.parametrize(
    ("keys", "value"),
    [("0.01", 0.01), ("1e3", 1000), ("-2", -2), ("0,3", None), ("", None), ("nan", None)],
)
def test_an_own_number_is_what_was_typed_or_has_a_message(keys, value):
    p = panel(params={"decay": 0})
    type_into(p, "decay", keys)
    assert repr(options_of(p.line).params["decay"]) == repr(value or 0)
    assert ("decay takes a number" in text(p)) == control(p, "Launch").disabled == (value is None)


@pytest.mark.parametrize(("label", "keys"), [("Peak LR", "0,001"), ("Steps", "1,000")])
def test_a_half_typed_value_is_nowhere(label, keys):
    p = panel(lr=0.5, steps=20)
    line = p.line
    type_into(p, label, keys)
    assert (p.line, control(p, label).value) == (line, keys)
    assert "%%launch" not in text(p)


def test_steps_return_when_tokens_are_deleted():
    p = panel(batch_size=5, seq_len=100, steps=10)
    for keys in ("5", ""):
        control(p, "Tokens").value = keys
    assert (options_of(p.line).steps, control(p, "Steps").value) == (10, "10")


@pytest.mark.parametrize(
    ("code", "label", "is_error"),
    [
        ("range(cfg.steps)", "Steps", True),
        ("cfg.scheduler(optimizer)", "Steps", True),
        ("cfg.scheduler(optimizer, steps=5)", "Steps", False),
        ("SGD(weights, lr=cfg.lr)", "Peak LR", True),
        ("SGD(weights, lr=cfg.lr or 0.1)", "Peak LR", False),
    ],
)
def test_emptying_a_value_that_the_code_needs_is_an_error(code, label, is_error):
    source = f"import nblaunch\ncfg = nblaunch.config()\n{code}"
    p = Panel(submission(source, steps=30, lr=0.5, schedule="cosine"))
    control(p, label).value = ""
    assert ("not set. Enter a value" in text(row_of(p, label))) == is_error
    assert control(p, "Launch").disabled == is_error
    if is_error:
        control(p, "Use ").click()
        assert not control(p, "Launch").disabled


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"nnodes": 2}, "only this node"),
        ({"nproc": 2222}, "2222 ranks share"),
        ({"steps": 5, "epochs": 2}, "one in epochs"),
    ],
)
def test_a_likely_slip_gets_a_note(options, note):
    assert note in text(panel(**options))


def test_a_copy_of_a_functions_panel_is_python_that_plans_the_same(monkeypatch):
    def fit(width, data):
        pass

    data, launched = {"rows": []}, []
    p = nblaunch.panel(fit, (3, data), lr=0.1, warmup="100%", steps=5, rdzv_backend="c10d")
    assert "Copy" not in text(p)
    monkeypatch.setattr(sys.modules["__main__"], "fit", fit, raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "data", data, raising=False)
    monkeypatch.setattr(
        nblaunch, "launch", lambda *a, **k: launched.append(nblaunch.panel(*a, **k))
    )
    control(p, "Steps").value = "7"
    (copy,) = (b for c in widgets(p) for b in Page(getattr(c, "head", "")).all("button"))
    exec(copy["data-copy"], {"fit": fit, "data": data})
    assert launched[0].line == p.line


def test_the_cells_runs_are_listed_and_their_settings_can_be_used():
    p = panel(lr=1, nproc=1, params={"width": 2})
    p.launch()
    control(p, "Peak LR").value, control(p, "width").value = "2", "4"
    p.launch()
    assert {"Runs of this cell", "width", "lr"} <= set(
        re.findall(r"Runs of this cell|\w+", text(p))
    )
    press(p._history, "use", 1)
    assert values(p, "Peak LR", "width") == ["1.0", "2"]


def test_an_edit_to_a_script_is_shown_and_said_at_the_launch():
    write("train.py", "LR = 0.001\nwidth = 4\nprint(LR, width)")
    p = nblaunch.panel("train.py", devices="cpu")
    write("train.py", "LR = 0.07\nwidth = 8\nprint(LR, width)")
    p.launch()
    assert values(p, "Peak LR", "width") == ["0.07", "8"]
    assert "width 4 → 8, lr 0.001 → 0.07" in text(p)
    assert p.job.wait().logs(rank=0) == "0.07 8\n"


def test_a_bash_scripts_panel_agrees_with_each_job_that_it_launches():
    write("train.py", "import sys\nprint(sys.argv[1:])")
    write("rate", "0.001")
    script = "torchrun --nproc-per-node 1 train.py --lr $(cat rate)"
    write("run.sh", script)
    p = nblaunch.panel("run.sh")
    for name, edit, rate in (("run.sh", f"{script}5", "0.0015"), ("rate", "0.07", "0.075")):
        write(name, edit)
        p.launch()
        assert values(p, "Peak LR") == [rate]
        assert rate in p.job.wait().logs(rank=0)
    assert len(nblaunch.jobs()) == 2
