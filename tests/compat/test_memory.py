import torch

from nblaunch.compat.memory import PeakMeter


def test_the_peak_on_a_cpu_is_of_the_tensors_that_were_made_since():
    earlier = torch.zeros(1_000_000)
    peak = PeakMeter("cpu")
    first = torch.zeros(1000)
    second = first + first
    del earlier, first, second
    torch.zeros(1500)
    assert peak.stop() == 8000
