from nblaunch.estimation.ledger import Allocation, Ledger


def allocate(ledger, size, part="activations", on_gpu=False):
    allocation = Allocation(size=size, has_values=False, on_gpu=on_gpu, part=part)
    ledger.set_size(allocation, size)
    return allocation


def test_the_parts_are_those_of_the_peak_by_what_is_known_of_them_later():
    ledger = Ledger()
    allocate(ledger, 100, "weights")
    gradient, activation = allocate(ledger, 100), allocate(ledger, 300)
    ledger.set_size(activation, 0)
    allocate(ledger, 200, "optimizer")
    gradient.part = "gradients"
    parts = {"weights": 100, "gradients": 100, "optimizer": 0, "activations": 300, "other": 0}
    assert (ledger.everywhere.peak, ledger.everywhere.parts()) == (500, parts)


def test_a_gpu_counts_only_its_own_tensors_in_whole_blocks():
    ledger = Ledger()
    allocate(ledger, 10_000)
    allocate(ledger, 513, on_gpu=True)
    assert (ledger.on_gpu.peak, ledger.everywhere.peak) == (1024, 10_513)
