"""What pickle alone would drop or merge, each as a user meets it. The jobs are real ones."""

import sys
import threading

import pandas as pd
import pytest
import torch

import nblaunch
from nblaunch.errors import JobFailed, LaunchError
from nblaunch.shipping.contents import CodeManifest
from nblaunch.store.events import Note, RankEvents
from tests.cells import run_cell, start_cell
from tests.shipping.differential import run_here
from tests.support import TIMEOUT, write

TRAINING = """
import torch
from torch import nn
model = nn.Linear(2, 1, bias=False); nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
def step():
    model(torch.ones(2)).backward(); optimizer.step(); optimizer.zero_grad()
    return model.weight.tolist()
"""
CASES = {
    "a gradient mask": (
        "mask = torch.tensor([1., 0]); model.weight.register_hook(lambda grad: grad * mask)",
        "step()",
        [[0.75, 1]],
    ),
    "a step hook": (
        "optimizer.register_step_post_hook(lambda *_: model.weight.data.clamp_(min=0.875))",
        "step()",
        [[0.875, 0.875]],
    ),
    "an optimizer that steps in the backward pass": (
        "model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())",
        "step()",
        [[0.5, 0.5]],
    ),
    "a hook that the cell removes": (
        "handle = model.weight.register_hook(torch.zeros_like)",
        "handle.remove(); step()",
        [[0.75, 0.75]],
    ),
    "a gradient from before": ("model(torch.ones(2)).backward()", "step()", [[0.5, 0.5]]),
    "a scheduler, which does not warn": (
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)",
        "import warnings; warnings.simplefilter('error'); step(); scheduler.step(); step()",
        [[0.625, 0.625]],
    ),
    "a constant with a graph": (
        "features = nn.Linear(2, 2)(torch.ones(2)) * 0 + 1",
        "model(features).backward(); model.weight.grad.tolist()",
        [[1, 1]],
    ),
}


def result(cell, earlier="", **options):
    return run_cell(cell, earlier, nproc=1, **options).result()


def notes(job):
    events = RankEvents(job.run).refresh()
    return [note.text for _, note in events.every(Note)]


@pytest.mark.parametrize(("earlier", "cell", "expected"), CASES.values(), ids=CASES)
def test_the_state_of_training_travels(earlier, cell, expected):
    assert run_here(f"{TRAINING}{earlier}\n{cell}", {}, "<here>") == expected
    assert result(cell, TRAINING + earlier) == expected


def test_the_launchs_rate_reaches_an_optimizer_with_a_patched_step():
    earlier = TRAINING + "inner = optimizer.step; optimizer.step = lambda: inner()"
    assert result("step()", earlier, lr=0.5) == [[0.5, 0.5]]


def test_a_hook_that_cannot_be_sent_is_refused_with_its_tensors_name():
    earlier = TRAINING + "import threading; model.weight.register_hook(threading.Lock().acquire)"
    with pytest.raises(LaunchError, match="`model` holds a lock"):
        start_cell("model", earlier)


def test_a_gradient_cannot_pass_through_a_graph_of_the_kernel():
    earlier = TRAINING + "outputs = {'first': model(torch.ones(2))}"
    job = start_cell("model; outputs['first'].backward()", earlier, nproc=1)
    with pytest.raises(JobFailed, match=r"`outputs\['first'\]` was computed in an earlier cell"):
        job.result()


def test_the_hooks_of_a_rank_and_of_the_kernel_never_replace_each_other(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    double = "for _ in range(4): model.register_forward_hook(lambda _, __, output: output * 2)\n"
    model = result(double + "model", TRAINING + double)
    exec(double, {"model": model})
    assert model(torch.ones(2)).item() == 2 * 2**12


def test_global_hooks_run_once_beside_ours_until_the_kernel_removes_them(monkeypatch):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 1)  # as our own hook has
    cell = "step(); model.weight.tolist()"
    with register_optimizer_step_post_hook(
        lambda o, *_: o.param_groups[0]["params"][0].data.neg_()
    ):
        jobs = [run_cell(cell, TRAINING, nproc=1, group="g") for _ in range(2)]
    jobs.append(run_cell(cell, TRAINING, nproc=1, group="g"))
    assert [job.result()[0][0] for job in jobs] == [-0.75, -0.75, 0.75]
    assert [job.observed.steps for job in jobs] == [1, 1, 1]


def test_a_global_hook_that_cannot_be_sent_is_named():
    def log_outputs(*_, lock=threading.Lock()):  # noqa: B008
        pass

    with (
        torch.nn.modules.module.register_module_forward_hook(log_outputs),
        pytest.raises(LaunchError, match=r"`lock` \(which `.*log_outputs` uses\) is a lock"),
    ):
        start_cell("1")


def test_frames_that_share_memory_stay_separate_on_a_rank_and_in_the_result():
    earlier = """
        import pandas as pd
        raw = pd.DataFrame({"x": [1.0, 2.0]}); train = raw.reset_index(drop=True)
    """
    cell = "train.loc[0, 'x'] = 9; raw, train, raw.reset_index(drop=True)"
    raw, train, test = result(cell, earlier)
    test.loc[1, "x"] = 8
    assert [frame.x.tolist() for frame in (raw, train, test)] == [[1, 2], [9, 2], [1, 8]]


@pytest.mark.parametrize("cold", [False, True])
def test_the_settings_of_libraries_travel_and_the_view_says_so(cold):
    cell = """
        import pandas, torch
        torch.ones(1).requires_grad_().add(1).requires_grad, pandas.options.compute.use_numexpr
    """
    with torch.no_grad(), pd.option_context("compute.use_numexpr", False):
        job = run_cell(cell, nproc=1, cold=cold)
    assert job.result() == (False, False)
    assert "torch's grad_enabled is False" in notes(job)[0]


def test_a_group_takes_a_setting_only_when_the_kernel_changes_it():
    def dtype(before=""):
        return result(f"import torch\n{before}\ntorch.ones(1).dtype", group="g")

    torch.set_default_dtype(torch.float64)
    try:
        seen = [dtype(), dtype("torch.set_default_dtype(torch.float16)"), dtype()]
    finally:
        torch.set_default_dtype(torch.float32)
    assert [*seen, dtype()] == [torch.float64, torch.float16, torch.float16, torch.float32]


def test_the_view_says_that_the_kernels_seed_does_not_hold_if_that_matters():
    with torch.random.fork_rng():
        jobs = [
            run_cell(cell, "import torch; torch.manual_seed(7)", nproc=1)
            for cell in ("torch.rand(1)", "torch.ones(1)", "torch.manual_seed(7); torch.rand(1)")
        ]
    said = [any("manual_seed(7) does not hold" in note for note in notes(job)) for job in jobs]
    assert said == [True, False, False]


VARIABLES = """
    import threading
    lr, ckpt, lock, big, API_KEY = 0.1, "a.pt", threading.Lock(), bytes(1 << 21), "abcdefgh"
    model_a, choice = bytes(1 << 21), {"name": "big"}
    class Net: pass
    def lookup(name): return globals()[name]
"""
LOOKUPS = {
    'globals().get("lr", 1), "ckpt" in globals(), "other" in globals()': (0.1, True, False),
    'vars()["lr"], locals().get("ckpt"), "lock" in dir()': (0.1, "a.pt", True),
    "from __main__ import lr as rate\nrate": 0.1,
    'len(globals()[choice["name"]])': 1 << 21,
    "len(globals()[f'model_{chr(97)}'])": 1 << 21,
    "len(lookup('big'))": 1 << 21,
    "lookup('teN'[::-1]).__name__": "Net",
    "{k: v for k, v in globals().items() if isinstance(v, float)}": {"lr": 0.1},
    "sum(isinstance(v, bytes) for v in list(globals().values()))": 2,
    "def f():\n global lock\n try: lock\n except NameError: lock = 1; return 'missing'\nf()": None,
}


@pytest.mark.parametrize(("cell", "expected"), LOOKUPS.items())
def test_a_lookup_by_a_string_finds_what_it_finds_in_the_kernel(
    notebook, cell, expected, monkeypatch
):
    notebook.run(VARIABLES)
    assert notebook.launch(cell) == expected
    monkeypatch.setitem(sys.modules, "__main__", notebook.main)
    assert run_here(cell, notebook.names, "<here>") == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("if globals().get('lock'): pass", "`lock` is a lock.*Create it in the launched code"),
        ("len(globals()['gib'[::-1]])", "`big` is 1 MB or more.*Write its name"),
        ("str(eval('api_key'.upper()))", "`API_KEY` is named like a secret"),
    ],
)
def test_a_value_that_such_a_lookup_finds_and_that_was_not_sent_is_named(notebook, cell, message):
    notebook.run(VARIABLES)
    code = notebook.pack(cell)
    with pytest.raises(AssertionError, match=f"LaunchError: The notebook's {message}"):
        notebook.result_of(code)
    assert not any(b"abcdefgh" in file.read_bytes() for file in code.iterdir())


@pytest.mark.parametrize(
    "cell",
    [
        "globals().get('lr', 1), 'ckpt' in dir(), eval('lr')",
        "globals()[ckpt] = 1; globals().update(a=1)",
        "def f(a): return locals(), vars(a), dir()\neval(ckpt, {})",
        "def eval(model): pass\neval(lr)",
        "if __name__ == '__main__': default()",
    ],
)
def test_other_variables_stay_in_the_kernel_unless_any_name_may_be_read(notebook, cell):
    notebook.run(VARIABLES + "    def default(): return globals().get('lr')")
    assert not CodeManifest.read(notebook.pack(cell)).reads_any_name


def test_a_variable_that_a_rank_cannot_load_matters_only_if_it_is_used(notebook, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernel_only", type(sys)("kernel_only"))
    notebook.run("import kernel_only\nlr = 0.1")
    assert notebook.launch("globals()['rl'[::-1]]") == 0.1
    rank = notebook.start(notebook.pack("globals()['ylno_lenrek'[::-1]].name"))
    assert "loading `kernel_only` failed (No module named" in rank.stderr


def test_a_group_forgets_a_variable_that_the_kernel_has_deleted():
    cell = "'ckpt' in globals()"
    assert [result(cell, earlier, group="g") for earlier in ("ckpt = 1", "")] == [True, False]


def test_an_option_reaches_its_keyword_though_an_unread_variable_has_that_name():
    cell = "def train(width=1): return width\nlen(dir()) and train()"
    assert result(cell, "width = 5", params={"width": 2}) == 2


def messages(job):
    job.wait(TIMEOUT)
    return [notice.message for notice in job.notices if notice.kind == "tracker-not-shared"]


def test_an_optuna_trial_in_the_kernels_memory_gets_one_notice():
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study()
    job = nblaunch.launch(lambda trial: trial.suggest_float("lr", 0, 1), [study.ask()], nproc=2)
    (message,) = messages(job)
    assert message.startswith("`args[0]` is an Optuna trial") and "storage" in message
    job = start_cell("study.trials", "import optuna; study = optuna.create_study()", nproc=1)
    assert [message[:26] for message in messages(job)] == ["`study` is an Optuna study"]


def test_an_optuna_study_with_a_database_records_what_a_rank_suggests(folder):
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study(storage=f"sqlite:///{folder}/study.db")
    job = nblaunch.launch(lambda trial: trial.suggest_float("lr", 0, 1), [study.ask()], nproc=1)
    assert messages(job) == []
    assert study.trials[0].params == {"lr": job.result()}


def test_a_wandb_run_of_the_kernel_gets_a_notice_and_its_config_is_refused(monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    earlier = "import wandb; run, config = wandb.run, wandb.config"
    try:
        run = wandb.init(config={"lr": 1})
        (sent,) = messages(start_cell("run.log({'loss': 1})", earlier, nproc=1))
        (active,) = messages(start_cell("wandb.log({'loss': 1})", earlier, nproc=1))
        with pytest.raises(LaunchError, match=r"`config` is the config.*dict\(wandb.config\)"):
            start_cell("config.lr", earlier)
    finally:
        wandb.teardown()
    assert sent.startswith("`run` is a wandb run") and f'wandb.init(id="{run.id}"' in active


def test_an_mlflow_run_of_the_kernel_gets_a_notice_whose_fix_works(monkeypatch, folder):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (folder / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with mlflow.start_run() as run:
        fix = f'mlflow.start_run(run_id="{run.info.run_id}")'
        log = "mlflow.log_metric('loss', 1)"
        write("logs_loss.py", f"import mlflow; {log}")
        (message,) = messages(start_cell("import logs_loss", nproc=1))
        assert fix in message
        assert messages(start_cell(f"{fix}; {log}", "import mlflow", nproc=1)) == []
    assert mlflow.get_run(run.info.run_id).data.metrics == {"loss": 1}


def test_a_tensorboard_writer_is_refused(folder):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    with tensorboard.SummaryWriter(folder) as writer:  # noqa: SIM117
        with pytest.raises(LaunchError, match=r"`args\[0\]` is a TensorBoard writer.*on rank 0"):
            nblaunch.launch(print, [writer])
