import math

import pytest

from nblaunch.views import units

NUMBERS = {0: "0", 0.123456: "0.1235", 3e-4: "3e-4", -12345.6: "-12,346", 2.5e9: "2.5e9"}
DURATIONS = {-1: "0s", 59.9: "59s", 187: "3m 07s", 3600: "1h 00m", 187_200: "2d 04h"}


@pytest.mark.parametrize(
    ("value", "text"), [*NUMBERS.items(), (math.nan, "NaN"), (math.inf, "inf")]
)
def test_numbers_are_short(value, text):
    assert units.number(value) == text


@pytest.mark.parametrize(("seconds", "text"), DURATIONS.items())
def test_durations_have_two_units(seconds, text):
    assert units.duration(seconds) == text
