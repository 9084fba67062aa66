"""Tensors, arrays and torch's own machinery, all in one rank, since importing torch is slow."""

import numpy as np
import pytest
import torch

from nblaunch.errors import LaunchError

EARLIER = """
    import numpy as np, pandas as pd, torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset
    from typing import NamedTuple

    big = torch.arange(1 << 20, dtype=torch.float32)
    part, as_bytes, as_array = big[4:8], big.view(torch.uint8), big.numpy()[::-1]
    small = torch.zeros(2, 3); small_column = small.t()[1]
    tensors = {
        "bf16": torch.randn(5).bfloat16(),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
        "bool": torch.tensor([True, False]),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "channels last": torch.randn(1, 2, 3, 4).to(memory_format=torch.channels_last),
        "expanded": torch.ones(1).expand(5),
        "sparse": torch.eye(3).to_sparse(),
        "leaf": torch.ones(2, requires_grad=True),
        "computed": torch.ones(2, requires_grad=True) * 2,
        "frozen": nn.Parameter(torch.ones(2), requires_grad=False),
    }
    arrays = {
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "strided": np.arange(10)[::-3],
        "dates": np.array(["2020-01-01"], "datetime64[D]"),
        "records": np.array([(1, "ab")], [("n", ">i4"), ("s", "U2")]),
        "objects": np.array([{}, None]),
        "no dimensions": np.array(1.5),
        "empty": np.zeros((0, 2)),
        "read-only": np.broadcast_to(np.arange(2), (3, 2)),
    }
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(4, 2), nn.Linear(2, 4)
            self.head.weight = self.embed.weight
        def forward(self, x):
            return self.head(self.embed(x))
    model = Tied()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return x * 2
        @staticmethod
        def backward(ctx, grad): return grad * 2

    @torch.no_grad()
    def predict(x): return model(x)

    @torch.compile(backend="eager", fullgraph=True)
    def compiled(x): return x * OFFSET, torch.compiler.is_compiling()
    compiled_model = torch.compile(model, backend="eager")

    OFFSET = 10
    class Batch(NamedTuple):
        rows: torch.Tensor
    class Rows(Dataset):
        def __len__(self): return 2
        def __getitem__(self, index): return small_source[index] + OFFSET
    small_source = torch.arange(2)
    def collate(rows): return Batch(torch.stack(rows))
"""

CELL = """
    import pathlib
    part[0] = -1
    small_column[0] = 7
    model(torch.tensor([1])).sum().backward()
    optimizer.step(); scheduler.step()
    x = torch.ones(1, requires_grad=True)
    Double.apply(x).backward()
    maps = pathlib.Path("/proc/self/maps")
    def batches(method):
        loader = DataLoader(
            Rows(), 2, collate_fn=collate, num_workers=1, multiprocessing_context=method
        )
        return [(type(batch) is Batch, batch.rows.tolist()) for batch in loader]
    dict(
        tensors=tensors, arrays=arrays, frame=frame, model=model, big=big, part=part,
        shared=(big[4].item(), as_bytes[19].item(), as_array[-5], small[0, 1].item()),
        mapped=[
            line.split()[1] for line in maps.read_text().splitlines() if "/buffers-" in line
        ] if maps.exists() else ["rw-p"],
        gradient=x.grad.item(), lr=optimizer.param_groups[0]["lr"],
        predicted=predict(torch.tensor([0])), compiled=compiled(torch.ones(1)),
        compiled_model=compiled_model(torch.tensor([0])),
        compiled_here=torch.compile(model, backend="aot_eager")(torch.tensor([0])),
        fork=batches("fork"), spawn=batches("spawn"),
    )
"""


@pytest.fixture(scope="module")
def kernel(module_notebook):
    module_notebook.run(EARLIER)
    return module_notebook.names


@pytest.fixture(scope="module")
def code(module_notebook, kernel):
    return module_notebook.pack(CELL)


@pytest.fixture(scope="module")
def rank(module_notebook, code):
    return module_notebook.result_of(code)


def test_tensors_go_and_come_back_exact(kernel, rank):
    for name, sent in kernel["tensors"].items():
        back = rank["tensors"][name]
        facts = [
            (type(t), t.dtype, t.layout, t.requires_grad, t.is_sparse or t.stride())
            for t in (sent, back)
        ]
        assert facts[0] == facts[1], name
        assert back.to_dense().tolist() == sent.to_dense().tolist(), name


def test_arrays_go_and_come_back_exact(kernel, rank):
    for name, sent in kernel["arrays"].items():
        np.testing.assert_array_equal(rank["arrays"][name], sent, strict=True)
        assert rank["arrays"][name].flags.writeable == sent.flags.writeable, name
    assert rank["arrays"]["fortran"].flags.f_contiguous
    assert rank["frame"].equals(kernel["frame"])


def test_views_share_memory_on_the_rank_and_in_the_result(kernel, rank):
    assert rank["shared"] == (-1, 0xBF, -1, 7)
    assert rank["part"].data_ptr() == rank["big"][4:].data_ptr()
    assert kernel["big"][4] == 4


def test_a_large_tensor_is_written_once_and_mapped_copy_on_write(code, rank):
    assert 4 << 20 <= sum(file.stat().st_size for file in code.glob("*.bin")) < 5 << 20
    assert rank["mapped"] == ["rw-p"]


def test_a_model_stays_tied_to_itself_and_to_its_optimizer(kernel, rank):
    model = rank["model"]
    assert type(model) is kernel["Tied"] and model.head.weight is model.embed.weight
    assert not torch.equal(model.head.bias, kernel["model"].head.bias)
    assert rank["lr"] == 0.5


def test_torchs_decorators_and_autograd_functions_work(rank):
    assert rank["gradient"] == 2
    assert not rank["predicted"].requires_grad


def test_torch_compile_works_in_the_cell_and_in_earlier_cells(rank):
    assert rank["compiled"] == (torch.tensor([10.0]), True)
    assert torch.equal(rank["compiled_model"], rank["predicted"])
    assert torch.equal(rank["compiled_here"], rank["predicted"])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_use_the_notebooks_definitions(rank, method):
    assert rank[method] == [(True, [10, 11])]


def test_a_live_accelerator_is_refused(notebook):
    notebook.run("import accelerate\naccelerator = object.__new__(accelerate.Accelerator)")
    with pytest.raises(LaunchError, match=r"`accelerator` is an Accelerator.*launched code"):
        notebook.pack("accelerator.device")


def test_a_file_that_is_mapped_for_reading_is_not_copied(notebook):
    np.arange(10**6).tofile(notebook.folder / "tokens.bin")
    notebook.names["tokens"] = np.memmap(notebook.folder / "tokens.bin", int, "r", offset=8)
    code = notebook.pack("int(tokens[5])")
    assert not list(code.glob("*.bin")) and notebook.result_of(code) == 6


@pytest.mark.gpu
def test_a_cuda_tensor_arrives_on_the_ranks_device_and_returns_on_the_cpu(notebook, monkeypatch):
    last = torch.cuda.device_count() - 1
    monkeypatch.setenv("LOCAL_RANK", str(last))
    notebook.run("import torch\nx = torch.arange(5e6, device='cuda:0')\nview = x[1:]")
    device, back = notebook.launch("view[0] = -1\nstr(x.device), x")
    assert (device, back.device.type, back[1], back[-1]) == (f"cuda:{last}", "cpu", -1, 5e6 - 1)
