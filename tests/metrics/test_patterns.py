"""A `--metric` pattern is refused with its cause, or takes a bounded time."""

import re

import pytest

from nblaunch import OptionError
from nblaunch.metrics import patterns
from nblaunch.metrics.patterns import MetricPattern
from nblaunch.spec.options import OPTIONS

ENDLESS = "a" * 90 + ": none"


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?P<a>x{99999999999})", "too large"),
        ("x{99999999999}", "too large"),
        ("(?P<a>x{1,99999999999})", "too large"),
        ("(?P<a>x{2000000000})", "too large"),
        ("(?P<a>(x{9999}){9999})", "too large"),
        ("(?P<a>" + "(" * 40 + "x" + ")+" * 40 + ")", "too large"),
        ("(?P<a>" + "(" * 5000 + ")" * 5001, "nested too deeply"),
        ("(?P<a>x", "missing )"),
        (r"(?<=a+)(?P<a>\d)", "fixed-width"),
        (r"(?P<a>\U99999999)", "takes a pattern"),
        ("(?au)(?P<a>x)", "takes a pattern"),
        (re.compile(b"(?P<a>x)"), "takes a pattern"),
        (r"acc \d+", "named group"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_pattern_is_a_message(pattern, cause):
    with pytest.raises(OptionError, match=re.escape(cause)):
        OPTIONS["metric"].read(pattern)


def test_an_ordinary_pattern_with_many_counts_is_taken():
    pattern = r"\d{4}(-\d{2}){2} (\d{2}:){2}\d{2}\.\d{6} \w{64} (\w+ )+(?P<acc>\S{1,100000})"
    assert OPTIONS["metric"].read(pattern) == (pattern,)


def test_lines_that_take_too_long_are_skipped_and_then_the_pattern_is_given_up(monkeypatch):
    monkeypatch.setattr(patterns, "_HURRY_AFTER", 0.1)
    monkeypatch.setattr(patterns, "_GIVE_UP_AFTER", 0.6)
    pattern = MetricPattern(r"(a|aa)+: (?P<acc>\d)")
    assert (pattern.search("a: 1"), pattern.has_skipped) == ({"acc": "1"}, False)
    for _ in range(5):
        assert (pattern.search(ENDLESS), pattern.has_skipped) == ({}, True)
    assert pattern.search("a: 2") == {"acc": "2"}
    for _ in range(100_000):
        pattern.search(ENDLESS)
    assert pattern.search("a: 3") == {}
