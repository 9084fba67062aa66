"""A group that the release started outlives today's `clean`, and reads today's shared files."""

import nblaunch
from nblaunch.client.cleaning import clean
from tests.cells import run_cell


def test_a_running_released_group_is_not_cleaned_and_takes_equal_arrays(release, monkeypatch):
    release.run_notebook("running_group.ipy", NBLAUNCH_WARM_IDLE="0")
    release.enter(monkeypatch)
    assert clean(all=True).deleted == 0

    arrays = "import numpy\na, b = numpy.zeros(1 << 18), numpy.zeros(1 << 18)"
    cell = "a += 2\nfloat(a[-1]), float(b[-1]), float(kept[-1])"
    assert run_cell(cell, arrays, group="kept", nproc=1).result() == (2, 0, 1)

    nblaunch.attach("kept").stop()
    assert clean(all=True).deleted == 3
