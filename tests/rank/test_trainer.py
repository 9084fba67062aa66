import os

import pytest
import torch
from transformers import get_scheduler

from nblaunch import LaunchError
from nblaunch.spec.schedules import SCHEDULES, Schedule
from tests.support import write


def trainers_curve(arguments, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=arguments.learning_rate)
    warmup, extra = arguments.get_warmup_steps(steps), arguments.lr_scheduler_kwargs
    scheduler = get_scheduler(arguments.lr_scheduler_type, optimizer, warmup, steps, extra)
    return [arguments.learning_rate * scheduler.lr_lambdas[0](step) for step in range(steps)]


@pytest.mark.parametrize(
    ("kind", "floor", "warmup"),
    [
        *((kind, None, 4) for kind in SCHEDULES),
        *((kind, 0.01, 4) for kind in ("linear", "cosine", "polynomial")),
        ("wsd", 0.01, 0),
    ],
)
def test_trainer_follows_the_previewed_curve(rank, kind, floor, warmup):
    cfg = rank.start(lr=0.1, min_lr=floor, schedule=kind, warmup=warmup, steps=40)
    schedule = Schedule(kind, 0.1, floor, warmup, 40)
    expected = [schedule.lr(step) for step in range(40)]
    assert trainers_curve(cfg.training_arguments(), 40) == pytest.approx(expected)


@pytest.mark.parametrize(("ratio", "steps"), [(0.25, 10), (1.0, 40)])
def test_epochs_and_a_ratio_are_left_for_trainer_to_count(rank, ratio, steps):
    arguments = rank.start(epochs=2, warmup=ratio).training_arguments(max_steps=9)
    assert (arguments.num_train_epochs, arguments.max_steps) == (2, -1)
    assert arguments.get_warmup_steps(40) == steps


def test_keywords_give_what_the_launch_leaves_open(rank):
    own = {"gradient_accumulation_steps": 4, "lr_scheduler_type": "cosine", "output_dir": "mine"}
    arguments = rank.start(lr=0.1).training_arguments(**own)
    assert {name: getattr(arguments, name) for name in own} == own
    assert "output_dir" not in rank.read() and rank.notes() == ""


@pytest.mark.parametrize("chosen", [{"schedule": "wsd", "epochs": 1}, {"schedule": "inverse-sqrt"}])
def test_a_curve_that_trainer_lacks_is_refused(rank, chosen):
    with pytest.raises(LaunchError, match=r"Trainer's .* schedule needs"):
        rank.start(**chosen).training_arguments()


def test_only_resume_picks_up_an_earlier_jobs_checkpoint(rank):
    state = write("out/checkpoint-5/trainer_state.json", '{"global_step": 5}')
    os.utime(state, (1, 1))
    rank.patch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    cfg = rank.start(output_dir="out")
    rank.run.manifest_file.touch()
    assert cfg.training_arguments().resume_from_checkpoint is None
    assert "checkpoints of an earlier job" in rank.notes()
    arguments = rank.start(output_dir="out", resume=True).training_arguments()
    assert os.path.samefile(arguments.resume_from_checkpoint, state.parent)
