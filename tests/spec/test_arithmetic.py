import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nblaunch.spec.arithmetic import resolve
from nblaunch.spec.options import Options, Training

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
small = st.integers(1, 8)
BATCH = ("batch_size", "grad_accum", "global_batch_size")


def resolved(world=1, nnodes=1, **options):
    return resolve(Options().updated(options), world, nnodes)


@seeded
@given(small, small, small, small, small, st.sampled_from(BATCH))
def test_any_two_batch_numbers_give_the_third(size, accum, dp, tp, cp, unknown):
    numbers = dict(zip(BATCH, (size, accum, size * accum * dp), strict=True))
    result = resolved(dp * tp * cp, tp=tp, cp=cp, **{**numbers, unknown: None})
    assert (result.dp, result.problems) == (dp, ())
    assert numbers.items() <= result.training.numbers().items()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"batch_size": None, "grad_accum": None, "tp": 1}),
        ({"batch_size": 4}, {"grad_accum": 1, "global_batch_size": 8}),
        ({"global_batch_size": 8}, {"batch_size": 4, "grad_accum": 1}),
        ({"ep": 2, "batch_size": 1}, {"global_batch_size": 2}),
        ({"steps": "1e3", "warmup": "10%"}, {"warmup": 100}),
        ({"steps": 100, "warmup": 0.07}, {"warmup": 7}),
        ({"steps": 55, "warmup": 0.1}, {"warmup": 6}),
        ({"warmup": "10%"}, {"warmup": 0.1}),
        ({"steps": 10, "batch_size": 2, "seq_len": 8}, {"tokens": 320}),
        (
            {"tokens": "100B", "warmup": "1B-tokens", "global_batch_size": 1024, "seq_len": 8192},
            {"steps": 11920, "warmup": 119},
        ),
    ],
)
def test_what_follows_is_filled_in(options, expected):
    result = resolved(2, **options)
    assert {name: getattr(result.training, name) for name in expected} == expected
    assert result.problems == ()


@pytest.mark.parametrize(
    ("world", "options", "message"),
    [
        (
            8,
            {"batch_size": 1, "global_batch_size": 60},
            "among 8 ranks of batch size 1. Use 56 or 64",
        ),
        (8, {"global_batch_size": 4}, "Use 8."),
        (
            2,
            {"tp": 4},
            "tp 4 cannot run on 2 ranks: it needs a multiple of 4. Use tp 2 or 4 ranks",
        ),
        (4, {"ep": 3}, "Use ep 2"),
        (2, {"batch_size": 2, "grad_accum": 2, "global_batch_size": 16}, "is 8, not 16"),
        (1, {"steps": 10, "warmup": 11}, "longer than the run of 10"),
        (1, {"warmup": "150%"}, "at most 100%"),
        (1, {"tokens": 99, "batch_size": 1}, "without --seq-len"),
        (1, {"tokens": 9, "batch_size": 2, "seq_len": 8}, "less than one step"),
        (1, {"tokens": 64, "steps": 3, "batch_size": 2, "seq_len": 8}, "are 4 steps, not 3"),
        (1, {"lr": 0.1, "min_lr": 0.2}, "above the peak"),
    ],
)
def test_what_cannot_run_is_refused_with_the_nearest_values(world, options, message):
    (problem,) = resolved(world, **options).problems
    assert (problem.level, message in problem.message) == ("error", True)


def test_a_batch_that_does_not_divide_is_not_also_blamed_for_tokens():
    result = resolved(2, tp=4, batch_size=1, seq_len=8, tokens=800, warmup="80-tokens")
    assert [problem.option for problem in result.problems] == ["tp"]


NUMBERS = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("batch_size", "grad_accum", "tp", "pp", "cp", "ep", "seq_len"), small),
        **dict.fromkeys(("global_batch_size", "steps", "warmup"), st.integers(1, 99)),
        "tokens": st.integers(1, 9999),
    },
)


@seeded
@given(NUMBERS, small, st.integers(1, 3))
def test_every_fix_removes_its_problem(numbers, nproc, nnodes):
    for problem in resolved(nproc * nnodes, nnodes, **numbers).problems:
        for fix in problem.fixes:
            options = Options(nproc=nproc).updated(numbers).updated(fix.changes)
            after = resolve(options, options.nproc * nnodes, nnodes)
            assert problem.message not in [each.message for each in after.problems]
            assert problem.option not in ("tp", "pp", "cp") or after.dp


@seeded
@given(NUMBERS, small)
def test_resolving_twice_changes_nothing(numbers, world):
    once = resolve(Training(**numbers), world)
    assert once.problems or resolve(once.training, world) == once
