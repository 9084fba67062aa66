"""Where loops of many forms save when the end is announced, and that they resume exactly."""

import textwrap

import pytest

from tests.cells import run_cell

SETUP = """
import itertools, random, torch, nblaunch
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

cfg = nblaunch.config()
torch.manual_seed(0)
random.seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
loader = DataLoader(torch.randn(8, 4), 2, shuffle=True)
state = {"total": 0.0}

def backward(x=None):
    x = torch.randn(8, 4) * random.random() if x is None else x
    model(x).square().mean().backward()

def update():
    tick()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()

def train_step(x=None):
    backward(x)
    update()
"""
# The end is announced just before the third of twelve steps. Each form has the step to expect.
FORMS = {
    "for": (3, "start = RESTORE\nfor step in range(start, 12):\n    train_step()"),
    "from one": (3, "start = RESTORE\nfor i in tqdm(range(start + 1, 13)):\n    train_step()"),
    "in the header": (3, "for step in range(\n    RESTORE, 12\n):\n    train_step()"),
    "while": (3, "step = RESTORE\nwhile step < 12:\n    train_step()\n    step += 1"),
    "while true": (
        3,
        """
        start = RESTORE
        step = start
        while True:
            if step == 12:
                break
            step += 1
            train_step()
            continue
        """,
    ),
    "functions": (
        3,
        """
        def load():
            return RESTORE
        def train(length, first):
            for step in range(first, length):
                train_step()
        def main():
            start = load()
            train(12, start)
        main()
        """,
    ),
    "a class": (
        3,
        """
        class Run:
            def __init__(self):
                self.step = RESTORE
            def advance(self):
                train_step()
                self.step += 1
            def fit(self):
                while self.step < 12:
                    self.advance()
        Run().fit()
        """,
    ),
    "compiled": (
        3,
        """
        step_once = torch.compile(train_step, backend="eager")
        start = RESTORE
        for step in range(start, 12):
            step_once()
        """,
    ),
    "counts micro-batches": (
        6,
        """
        start = RESTORE
        for i in range(start, 24):
            backward()
            if i % 2:
                update()
        """,
    ),
    "counts epochs": (
        1,
        """
        start = RESTORE
        for epoch in range(start, 3):
            for x in loader:
                train_step(x)
        """,
    ),
    "counts steps over epochs": (
        4,
        """
        step = RESTORE
        for epoch in range(step // len(loader), 3):
            for x in loader:
                train_step(x)
                step += 1
        """,
    ),
    "an optimizer that steps less often": (
        4,
        """
        extra = torch.ones(1, requires_grad=True)
        slow = torch.optim.SGD([extra], lr=0.1)
        start = cfg.restore(OBJECTS, extra=extra, slow=slow)
        for step in range(start, 12):
            (extra * torch.rand(1)).backward()
            train_step()
            if step % 4 == 3:
                slow.step()
                slow.zero_grad()
        state["total"] = extra.item()
        """,
    ),
    "a skipped step": (
        4,
        """
        scaler = torch.amp.GradScaler("cpu")
        start = cfg.restore(OBJECTS, scaler=scaler)
        for step in range(start, 12):
            loss = model(torch.randn(8, 4)).sum() * (torch.inf if step == 1 else 1)
            scaler.scale(loss).backward()
            if step != 1:
                tick()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        state["total"] = scaler.get_scale()
        """,
    ),
    "skips what is done, and saves before its step": (
        3,
        """
        start = RESTORE
        for step in range(12):
            if step < start:
                continue
            if step == 10:
                cfg.save(step, OBJECTS)
            train_step()
        """,
    ),
    "has its step in a dict": (
        3,
        """
        state["total"] = 0
        cfg.restore(OBJECTS, state=state)
        while state["total"] < 12:
            train_step()
            state["total"] += 1
            if state["total"] == 10:
                cfg.save(state["total"], OBJECTS, state=state)
        """,
    ),
    "saves within an epoch, and has just ended one": (
        3,
        """
        loader = DataLoader(torch.randn(6, 4), 2, shuffle=True)
        step = cfg.restore(OBJECTS, state=state)
        for epoch in range(step // 3, 4):
            for x in tqdm(loader):
                train_step(x)
                step += 1
                if step % 10 == 0:
                    cfg.save(step, OBJECTS, state=state)
            state["total"] += random.random()
        """,
    ),
    # In the rest, only the program's own save is right.
    "a dict made in the call": (
        10,
        """
        start = cfg.restore(OBJECTS, state=state)
        total = state["total"]
        for step in range(start, 12):
            train_step()
            total += random.random()
            if step == 9:
                cfg.save(step + 1, OBJECTS, state={"total": total})
        state["total"] = total
        """,
    ),
    "a dict filled before the call": (
        10,
        """
        start = cfg.restore(OBJECTS, state=state)
        total = state["total"]
        def checkpoint(step):
            state.update(total=total)
            cfg.save(step, OBJECTS, state=state)
        for step in range(start, 12):
            train_step()
            total += random.random()
            if step == 9:
                checkpoint(step + 1)
        state["total"] = total
        """,
    ),
    "a start in other units": (
        8,
        """
        def train(start):
            for epoch in range(start, 3):
                for x in loader:
                    train_step(x)
                if epoch == 1:
                    cfg.save(4 * (epoch + 1), OBJECTS)
        start = RESTORE
        train(start // 4)
        """,
    ),
    "no optimizer": (
        10,
        """
        start = RESTORE
        for step in range(start, 12):
            tick()
            state["total"] = random.random()
            if step == 9:
                cfg.save(step + 1, OBJECTS)
        """,
    ),
}
OTHERS = {
    "only saves": """
        for step in range(12):
            train_step()
            if step % 10 == 0:
                cfg.save(step + 1, OBJECTS, keep=1)
        """,
    "within a pass": """
        step = RESTORE
        while step < 12:
            for x in loader:
                train_step(x)
                step += 1
                if step % 10 == 0:
                    cfg.save(step, OBJECTS)
        """,
    "ignores the start": "RESTORE\nfor step in range(12):\n    train_step()",
    "cannot write": """
        class Broken:
            def state_dict(self):
                raise OSError("no state")
            def load_state_dict(self, state):
                pass
        broken = Broken()
        start = cfg.restore(OBJECTS, broken=broken)
        for step in range(start, 12):
            train_step()
        """,
}
# One real rank runs all forms. Where it would wait to be stopped, it goes on to the next run.
CELL = """
import dataclasses, os, pathlib, runpy
from nblaunch.integrations import steering
from nblaunch.integrations.announced_end import AnnouncedEnd
from nblaunch.integrations.context import RankContext
from nblaunch.rank import configuration, hooks
from nblaunch.spec.rank_config import RankConfig
from nblaunch.store.announcing import announce_end
from nblaunch.store.events import Note, RankEvents, run_folder
from nblaunch.store.requests import END

class Answered(BaseException):
    pass

def answer(self, step, error=""):
    raise Answered(step, error)

def notes():
    return [event.text for _, event in RankEvents(run_folder()).refresh().every(Note)]

def run(file, output, announces=False):
    ticks = iter(range(1, 1000))
    def tick():
        if announces and next(ticks) == 3:
            announce_end(run_folder())

    END.path(run_folder()).unlink(missing_ok=True)
    os.environ.update(RankConfig(device="cpu", output_dir=output).to_env())
    configuration.reset()
    hooks.start(RankContext.current())
    try:
        left = runpy.run_path(file, {"tick": tick})
    except Answered as answered:
        return answered.args
    return [weight.tolist() for weight in left["model"].parameters()], left["state"]

AnnouncedEnd.answer, steering._CHECK_INTERVAL = answer, 0
results = {}
for number, (name, source) in enumerate(sources.items()):
    pathlib.Path(file := f"form_{number}.py").write_text(source)
    earlier = len(notes())
    result = results[name] = {"answer": run(file, f"out-{number}", announces=True)}
    result["notes"] = " ".join(notes()[earlier:])
    result["can_save"] = hooks._state.end.reported
    result["kept"] = sorted(path.name for path in pathlib.Path(f"out-{number}").glob("*/*/step-*"))
    result["resumed"], result["unbroken"] = run(file, f"out-{number}"), run(file, f"new-{number}")
results
"""


def program(form):
    form = textwrap.dedent(form).replace("RESTORE", "cfg.restore(OBJECTS)")
    return SETUP + form.replace("OBJECTS", "model=model, optimizer=optimizer, scheduler=scheduler")


@pytest.fixture(scope="module")
def results():
    forms = {name: form for name, (_, form) in FORMS.items()} | OTHERS
    sources = {name: program(form) for name, form in forms.items()}
    return run_cell(CELL, f"sources = {sources!r}", nproc=1, time_limit="1h").result()


@pytest.mark.parametrize("name", FORMS)
def test_a_loop_saves_at_the_first_point_from_which_it_resumes_exactly(results, name):
    result = results[name]
    assert result["answer"] == (FORMS[name][0], "")
    assert result["resumed"] == result["unbroken"]
    assert result["can_save"].resumes


def test_a_loop_that_only_its_own_save_can_end_says_so_at_its_start(results):
    assert (
        "own next cfg.save(), since `state` may be" in results["a dict made in the call"]["notes"]
    )
    assert (
        "own next cfg.save(), since its training loop" in results["a start in other units"]["notes"]
    )
    assert results["for"]["notes"] == results["counts epochs"]["notes"] == ""


def test_a_loop_that_only_saves_keeps_its_numbering_and_its_own_checkpoints(results):
    result = results["only saves"]
    assert (result["answer"], result["kept"]) == ((3, ""), ["step-1", "step-3"])
    assert not result["can_save"].resumes


def test_a_checkpoint_from_within_a_pass_over_a_loader_has_a_note(results):
    assert results["within a pass"]["answer"] == (3, "")
    assert "middle of a pass over a DataLoader" in results["within a pass"]["notes"]


def test_a_loop_that_would_not_go_on_from_the_step_saves_nothing(results):
    result = results["ignores the start"]
    assert (result["can_save"], result["kept"]) == (None, [])


def test_a_failed_save_is_the_answer(results):
    assert results["cannot write"]["answer"] == (3, "no state")
