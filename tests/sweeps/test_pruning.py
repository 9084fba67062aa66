import math

import pytest

from nblaunch.sweeps.pruning import checks_of, find_behind


def flat(value, steps=range(41)):
    return checks_of(list(steps), [value] * len(steps))


def behind(own, *others, share=0.5, mode="min"):
    return find_behind(own, share, [each.values for each in others], "loss", mode)


def test_checks_are_at_doubling_steps_and_average_the_last_fifth():
    steps = list(range(100))
    checks = checks_of(steps, steps)
    assert list(checks.values) == [1, 2, 4, 8, 16, 32, 64]
    assert (checks.values[64], checks.last_step, checks.last) == (58, 99, 99)
    assert list(checks_of([99, 199, 299, 399, 599], [0] * 5).values) == [99, 199, 299, 599]


@pytest.mark.parametrize(("mode", "pruned"), [("min", [3, 9]), ("max", [1])])
def test_a_point_is_behind_if_it_is_worse_than_the_median(mode, pruned):
    others = flat(1), flat(2), flat(100)
    assert [value for value in (1, 2, 3, 9) if behind(flat(value), *others, mode=mode)] == pruned


def test_the_reason_has_the_numbers():
    assert behind(flat(3), flat(1), flat(2)).reason == (
        "Pruned: in the steps up to 32, its recent loss averaged 3. "
        "The median of 2 other points there was 1.5."
    )


def test_only_like_steps_are_compared():
    steps = list(range(1000))
    finished = checks_of(steps, [1 / (1 + step) for step in steps])
    assert not behind(
        checks_of(steps[:200], [1 / (1 + s) for s in steps[:200]]), finished, finished
    )
    other_steps = flat(0, range(0, 1000, 7))
    assert not behind(flat(9, range(0, 500, 50)), other_steps, other_steps)
    just_begun = flat(0, range(3))
    assert not behind(flat(9), just_begun, just_begun)


def test_one_other_point_is_too_few_and_nan_is_none():
    assert not behind(flat(9), flat(1))
    assert not behind(flat(9), flat(1), flat(math.nan))


@pytest.mark.parametrize("share", [0, 0.05, 0.95])
def test_a_point_is_left_alone_at_its_start_and_near_its_end(share):
    assert not behind(flat(9), flat(1), flat(1), share=share)


def test_nan_is_behind_with_no_other_point():
    assert behind(flat(math.nan)).reason == "Pruned at step 40: its loss was nan."
