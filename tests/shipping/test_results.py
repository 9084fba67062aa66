import shutil

import pytest

from nblaunch.errors import LaunchError
from nblaunch.shipping.results import load_result

MODEL = """
    import math
    TABLE = bytes(5_000_000)
    class Model:
        calls = 0
        def area(self): return math.floor(self.size ** 2)
        def rows(self): return len(TABLE)
"""
TRAIN = "Model.calls = 9\nmodel = Model()\nmodel.size = 3\nmodel"


@pytest.fixture
def saved(notebook):
    notebook.run(MODEL)
    code = notebook.pack(TRAIN)
    assert notebook.start(code).returncode == 0
    return code.parent / "results" / "rank-0"


def test_an_instance_is_of_the_kernels_own_class_which_stays_as_it_is(notebook, saved):
    before = dict(vars(notebook.names["Model"]))
    model = load_result(saved, notebook.names)
    assert type(model) is notebook.names["Model"] and model.area() == 9
    assert dict(vars(type(model))) == before


def test_an_instance_is_of_the_class_as_it_was_defined_again(notebook, saved):
    notebook.run(MODEL)
    assert type(load_result(saved, notebook.names)) is notebook.names["Model"]


def test_a_result_does_not_bring_back_the_kernels_large_values(saved):
    assert sum(file.stat().st_size for file in saved.iterdir()) < 10_000


def test_a_result_loads_in_a_new_kernel_that_lacks_its_class(notebook, saved):
    notebook.names = {"__name__": "__main__", "saved": saved}
    cell = """
        from nblaunch.shipping.results import load_result
        model = load_result(saved)
        model.area(), "Model" in globals(), "math" in globals()
    """
    assert notebook.launch(cell) == (9, False, False)


def test_a_class_of_the_launched_cell_is_not_taken_for_the_kernels(notebook):
    notebook.run("class Model:\n    def name(self): return 'kernel'")
    cell = "NAME = 'rank'\nclass Model:\n    def name(self): return NAME\nModel()"
    assert notebook.launch(cell).name() == "rank"
    assert notebook.names["Model"]().name() == "kernel" and "NAME" not in notebook.names


def test_a_methods_unsendable_global_does_not_fail_the_result(notebook):
    cell = "log = (i for i in [])\nclass A:\n    size = 2\n    def f(self): log\nA()"
    assert notebook.launch(cell).size == 2


def test_a_result_that_cannot_be_pickled_fails_only_when_it_is_asked_for(notebook):
    with pytest.raises(LaunchError, match=r"succeeded.*`result\['rows'\]` is a generator"):
        notebook.launch("{'rows': (i for i in [])}")


@pytest.mark.parametrize("cell", ["x = 1", "1;", "None"])
def test_a_cell_with_no_result_gives_none(notebook, cell):
    assert notebook.launch(cell) is None


def test_a_result_outlives_its_folder_and_a_damaged_one_is_reported(notebook):
    code = notebook.pack("import numpy\nrows = numpy.arange(10**6)\nrows, rows[1:]")
    rows, rest = notebook.result_of(code)
    folder = code.parent / "results" / "rank-0"
    for file in folder.glob("*.bin"):
        file.write_bytes(b"")
    with pytest.raises(LaunchError, match="cannot be loaded"):
        load_result(folder)
    shutil.rmtree(code.parent)
    rows[-1] = -1
    assert rest[-2:].tolist() == [10**6 - 2, -1]
