import textwrap

import pytest

from nblaunch.client.estimating import estimate_submission
from nblaunch.client.submission import cell_submission, options_of
from nblaunch.compat.versions import ESTIMATE


@pytest.fixture
def estimate_cell():
    """Estimates a cell with no kernel. The cell's first line is line 1."""
    if reason := ESTIMATE.why_unavailable():
        pytest.skip(reason)

    def estimate(source, cancel=None, **options):
        namespace = {"__name__": "__main__"}
        exec("import os, torch, nblaunch\nfrom torch import nn", namespace)
        source = textwrap.dedent(source).lstrip("\n")
        cell = cell_submission(source, [], options_of(options), namespace)
        return estimate_submission(cell, cell.spec.options, cancel)

    return estimate
