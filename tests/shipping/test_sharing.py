"""Large values are stored once in a home, and still arrive as they were in the kernel."""

import errno
import os
import random
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nblaunch
from nblaunch.shipping import buffers
from nblaunch.shipping.packing import pack_cell, pack_function
from nblaunch.shipping.results import load_result, save_result
from nblaunch.store.folder import home, new_run
from nblaunch.system import blobs
from tests.cells import run_cell
from tests.disks import du

MB = 10**6


def packed(**values):
    code = new_run().code
    pack_cell(", ".join(values), values, code)
    return code


def saved(value):
    save_result(value, folder := new_run().result(0), {})
    return folder


def failing(code):
    def fail(*args, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_twenty_launches_with_one_tensor_store_it_once(kernel):
    kernel.run("import torch\ndata = torch.rand(50 * 2**20 // 4)")
    for index in range(20):
        kernel.run(f"%%launch --devices cpu --as job\ndata[{index}].item()")
        assert kernel.value(f"job.result() == data[{index}].item()")
    assert du(home()) < 60 * MB


def test_a_model_that_two_ranks_return_with_new_adapters_is_stored_once():
    model = """
        import torch
        from torch import nn
        widths = [1024] * 2 + [256] * 20 + [64] * 200
        model = nn.ModuleList(nn.Linear(width, width) for width in widths)
        for layer in model:
            layer.adapter = nn.Parameter(torch.zeros(2, layer.in_features))
    """
    cell = """
        import os
        for layer in model:
            layer.adapter.data += 1 + int(os.environ["RANK"])
        model
    """
    job = run_cell(cell, model)
    size = 4 * sum(weight.numel() for weight in job.result().parameters())
    assert [result[-1].adapter[0, 0].item() for result in job.results()] == [1, 2]
    assert size < du(home()) < size + 2 * MB


@pytest.mark.parametrize(
    "value", [random.Random(0).randbytes(3 * MB), list(range(700_000))], ids=type
)
def test_a_large_pickle_is_stored_once_for_all_jobs_and_once_for_all_ranks(value):
    for _ in range(3):
        packed(value=value)
    assert 3 * MB < du(home()) < 4 * MB
    results = [saved(value) for _ in range(3)]
    assert du(home()) < 8 * MB
    assert load_result(results[-1]) == value


def test_a_calls_large_values_are_stored_once_while_the_rest_of_it_changes(notebook):
    notebook.run("rows = [{'text': f'row {n}'} for n in range(150_000)]\nsame = rows")
    table = random.Random(0).randbytes(3 * MB)
    for number in range(4):
        notebook.run(f"def train(n, table): return {[*'abcd'[:number]]}, rows is same, table[n]")
        pack_function(notebook.names["train"], [number, table], code := new_run().code)
    assert 5 * MB < du(home()) < 7 * MB
    assert notebook.result_of(code) == (["a", "b", "c"], True, table[3])


def test_an_unsendable_part_of_a_large_argument_is_named():
    with pytest.raises(nblaunch.LaunchError, match=r"`args\[1\]\[0\]` is a generator"):
        pack_function(print, [0, [(n for n in ()), *range(2000)]], new_run().code)


@pytest.mark.parametrize("length", [20_000, 5_000_000])
def test_a_change_in_place_is_seen_wherever_it_is(length):
    data, places = torch.zeros(length), random.Random(0)
    folders = [(saved(data), data.clone())]
    for place in (0, length - 1, *places.sample(range(length), 3)):
        for same_memory in (data.data, data.numpy()):
            same_memory[place] += 1
            folders.append((saved(data), data.clone()))
    assert data._version == 0
    assert all(torch.equal(load_result(folder), then) for folder, then in folders)


def test_values_with_one_checksum_are_not_taken_for_each_other(monkeypatch):
    monkeypatch.setattr(blobs.zlib, "crc32", lambda *_: 0)
    folders = [saved(np.full(MB, number)) for number in (1, 2, 1)]
    assert [load_result(folder)[-1] for folder in folders] == [1, 2, 1]


@pytest.mark.parametrize("damage", [b"", bytes(8 * MB), np.ones(MB + 1).tobytes()], ids=len)
def test_a_damaged_blob_harms_no_later_job(damage):
    (file,) = saved(np.ones(MB)).glob("*.bin")
    file.write_bytes(damage)
    second, third = saved(np.ones(MB)), saved(np.ones(MB))
    assert load_result(second).sum() == MB
    assert (second / file.name).samefile(third / file.name)


def test_equal_values_share_a_file_and_no_memory():
    earlier = """
        import numpy, torch
        values = [torch.zeros(n) for n in (1 << 19, 1 << 19, 1 << 15, 1 << 15, 8, 8)]
        values += [numpy.zeros(1 << 18), numpy.zeros(1 << 18)]
        views = [value[1:] for value in values]
    """
    cell = """
        for number, value in enumerate(values):
            value[1] += number
        seen = [float(view[0]) for view in views]
        for value in values:
            value[1] = 0
        seen, values, views
    """
    seen, values, views = run_cell(cell, earlier).result(1)
    for number, value in enumerate(values):
        value[1] += number
    assert seen == [float(view[0]) for view in views] == list(range(8))
    assert du(home()) < 3 * MB


def test_ranks_that_save_one_result_at_once_write_it_once(monkeypatch):
    written, write, together = [], blobs._write, threading.Barrier(4)
    monkeypatch.setattr(blobs, "_write", lambda *args: written.append(args[0]) or write(*args))
    data = np.arange(4 * MB)

    def rank(_):
        together.wait()
        return saved(data)

    with ThreadPoolExecutor(4) as ranks:
        folders = list(ranks.map(rank, range(4)))
    assert [path.suffix for path in written].count(".bin") == 1 and du(home()) < 33 * MB
    assert all(np.array_equal(load_result(folder), data) for folder in folders)


@pytest.mark.parametrize("code", [errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EOPNOTSUPP])
def test_without_hard_links_each_job_has_its_own_copy(monkeypatch, code):
    value = np.arange(MB), bytes(MB)
    saved(value)
    monkeypatch.setattr(os, "link", failing(code))
    array, text = load_result(saved(value))
    assert np.array_equal(array, value[0]) and text == value[1]
    assert 18 * MB < du(home()) < 19 * MB


def test_writing_over_shared_files_changes_no_other_folder():
    old, new = ((np.full(MB, number), bytes([number]) * MB) for number in (1, 2))
    kept, result = saved(old), saved(old)
    result.rename(result.with_name(f".{result.name}.{os.getpid()}"))  # as a killed rank leaves it
    save_result(new, result, {})
    assert [(a[-1], b[-1]) for a, b in map(load_result, (kept, result))] == [(1, 1), (2, 2)]
    kept, code = packed(value=old), packed(value=old)
    before = {file: file.read_bytes() for file in kept.iterdir()}
    pack_cell("value", {"value": new}, code)
    assert all(file.read_bytes() == data for file, data in before.items())
    assert (code / "buffers-0.bin").read_bytes() == new[0].tobytes()


def test_a_folder_is_whole_without_the_store_and_in_a_copy(folder):
    saved(data := torch.rand(MB))
    copy = shutil.copytree(result := saved(data), folder / "copy")
    shutil.rmtree(home() / "blobs")
    assert torch.equal(load_result(result), data) and torch.equal(load_result(copy), data)


def test_many_tensors_need_few_files_and_none_stays_open(monkeypatch):
    monkeypatch.setattr(buffers, "_MAX_FILES", 300)
    few = [np.full(8192, number) for number in range(290)]
    many = [np.full(8192 + number, number) for number in range(700)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 20, limits[1]))
    try:
        folders = saved(few), saved(many)
        loaded = [load_result(folder) for folder in folders]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [len(list(folder.glob("*.bin"))) for folder in folders] == [290, 1]
    assert all(map(np.array_equal, [*loaded[0], *loaded[1]], [*few, *many]))


def test_a_launch_that_fails_half_way_leaves_none_of_its_data(monkeypatch):
    write = blobs._write

    def fill_the_disk(path, content):
        (failing(errno.ENOSPC) if path.name == "buffers-1.bin" else write)(path, content)

    monkeypatch.setattr(blobs, "_write", fill_the_disk)
    values = np.zeros(MB), np.ones(MB)
    with pytest.raises(nblaunch.LaunchError, match="No space left"):
        nblaunch.launch(print, values)
    assert du(home()) < MB
    with pytest.raises(nblaunch.LaunchError, match="No space left"):
        load_result(saved(values))
    assert du(home()) < MB
