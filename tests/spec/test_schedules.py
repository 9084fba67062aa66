import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import get_scheduler

from nblaunch.spec.schedules import SCHEDULES, Schedule

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@st.composite
def numbers(draw):
    steps = draw(st.integers(2, 120))
    peak = draw(st.floats(1e-5, 1))
    floor = draw(st.none() | st.floats(0.01, 0.9).map(lambda share: share * peak))
    return {"peak": peak, "floor": floor, "warmup": draw(st.integers(0, steps - 1)), "steps": steps}


def ours(s):
    return pytest.approx([s.lr(step) for step in range(s.steps + 1)], rel=1e-9, abs=1e-15)


def transformers(s, name, **extra):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=s.peak)
    (factor,) = get_scheduler(name, optimizer, s.warmup, s.steps, extra).lr_lambdas
    return [s.peak * factor(step) for step in range(s.steps + 1)]


def megatron(s, position):
    """Its `OptimizerParamScheduler.get_lr`, with a cosine for WSD's decay."""
    floor = s.floor or 0
    if s.warmup and position <= s.warmup:
        return s.peak * position / s.warmup
    if s.kind == "constant":
        return s.peak
    if s.kind == "inverse-sqrt":
        return max(floor, s.peak * max(s.warmup, 1) ** 0.5 / max(position, 1) ** 0.5)
    start = s.steps - s.decay_steps if s.kind == "wsd" else s.warmup
    if position <= start:
        return s.peak
    ratio = (position - start) / (s.steps - start)
    share = 1 - ratio if s.kind == "linear" else (math.cos(math.pi * ratio) + 1) / 2
    return floor + share * (s.peak - floor)


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine", "wsd", "inverse-sqrt"])
@seeded
@given(numbers())
def test_schedules_are_megatrons(kind, numbers):
    s = Schedule(kind, **numbers)
    assert [megatron(s, step) for step in range(s.steps + 1)] == ours(s)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("constant", "constant_with_warmup"), *((k, k) for k in ("linear", "cosine", "polynomial"))],
)
@seeded
@given(numbers())
def test_schedules_with_no_floor_are_those_of_transformers(kind, name, numbers):
    s = Schedule(kind, **{**numbers, "floor": None})
    assert transformers(s, name) == ours(s)


@pytest.mark.parametrize(
    ("kind", "name", "key"),
    [
        ("cosine", "cosine_with_min_lr", "min_lr"),
        ("linear", "polynomial", "lr_end"),
        ("polynomial", "polynomial", "lr_end"),
    ],
)
@seeded
@given(numbers().filter(lambda numbers: numbers["floor"]))
def test_floors_are_those_of_transformers(kind, name, key, numbers):
    s = Schedule(kind, **numbers)
    assert transformers(s, name, **{key: s.floor}) == ours(s)


@seeded
@given(numbers())
def test_wsd_is_that_of_transformers_but_always_warms_up_from_zero(numbers):
    s = Schedule("wsd", **{**numbers, "warmup": 0 if numbers["floor"] else numbers["warmup"]})
    extra = {"num_decay_steps": s.decay_steps, "min_lr_ratio": (s.floor or 0) / s.peak}
    assert transformers(s, "warmup_stable_decay", **extra) == ours(s)


@seeded
@given(numbers().filter(lambda numbers: numbers["warmup"]))
def test_inverse_sqrt_after_a_warm_up_is_that_of_transformers(numbers):
    s = Schedule("inverse-sqrt", **{**numbers, "floor": None})
    assert transformers(s, "inverse_sqrt") == ours(s)


def test_a_cosine_has_the_values_that_megatron_core_gives():
    s = Schedule("cosine", peak=1, floor=0.1, warmup=2, steps=8)
    expected = [0, 0.5, 1, 0.94, 0.775, 0.55, 0.325, 0.16, 0.1, 0.1]
    assert [s.lr(step) for step in range(10)] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("kind", SCHEDULES)
@seeded
@given(numbers())
def test_after_the_warm_up_a_rate_never_rises_even_past_the_end(kind, numbers):
    s = Schedule(kind, **numbers)
    rates = [s.lr(step) for step in range(s.warmup, 3 * s.steps)]
    assert rates == sorted(rates, reverse=True)
    assert rates[0] == pytest.approx(s.peak) and rates[-1] >= (s.floor or 0)


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_run_may_be_all_warm_up(kind):
    s = Schedule(kind, peak=1, warmup=4, steps=4)
    assert [s.lr(step) for step in range(4)] == [0, 0.25, 0.5, 0.75]
    assert 0 <= s.lr(4) <= 1
