"""A rank computes what the kernel would have, or says which value it cannot use."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.shipping.generated_cells import TOPICS

SEEDS = 16 * len(TOPICS)
REFUSAL = r"LaunchError: `computed\d+` was computed in an earlier cell"


def test_generated_cells_compute_the_same_in_the_kernel_and_on_a_rank():
    command = [sys.executable, "-m", "tests.shipping.differential", str(SEEDS)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    cases = [json.loads(line) for line in output.splitlines()]
    computed = [case for case in cases if not re.match(REFUSAL, str(case["rank"]))]
    assert len(computed) > 0.9 * SEEDS
    for case in computed:
        assert isinstance(case["kernel"], list), case
        assert case["rank"] == case["kernel"], f"with generate({case['seed']})"
