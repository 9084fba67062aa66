import pytest


def test_a_cell_runs_as_a_script_with_no_names_added(notebook):
    cell = """
        import sys, __main__
        [name for name in globals() if name[:2] != "__"], vars(__main__) is globals(), sys.argv[1:]
    """
    assert notebook.launch(cell, "--lr", "a b") == (["sys"], True, ["--lr", "a b"])


@pytest.mark.parametrize("call", ["fail()", "await asyncio.sleep(0) or fail()"])
def test_a_traceback_has_the_lines_of_the_cells_and_no_others(notebook, call):
    notebook.run("import asyncio\ndef fail():\n    raise ValueError('bad')")
    rank = notebook.start(notebook.pack(f"x = 1\n{call}"))
    assert rank.returncode == 1
    first, second = [line for line in rank.stderr.splitlines() if line.startswith("  File")]
    assert 'cell.py", line 2' in first and "line 3, in fail" in second
    assert call in rank.stderr and "raise ValueError('bad')" in rank.stderr


def test_an_exception_goes_through_the_exception_hook(notebook):
    cell = "import sys\nsys.excepthook = lambda kind, *_: print(kind.__name__)\n1 / 0"
    assert notebook.start(notebook.pack(cell)).stdout == "ZeroDivisionError\n"


def test_the_cells_own_exit_code_is_kept(notebook):
    assert notebook.start(notebook.pack("raise SystemExit(3)")).returncode == 3


def test_top_level_await_and_asyncio_run_work_in_one_cell(notebook):
    notebook.run("import asyncio\nasync def get(x): return await asyncio.sleep(0, x)")
    assert notebook.launch("a = await get(1)\nb = asyncio.run(get(2))\nawait get(a + b)") == 3


def test_inspect_finds_the_newest_source_of_functions_and_classes(notebook):
    notebook.run("class Kept:\n    def f(self): pass\nclass Replaced:\n    version = 1")
    notebook.run("x = 0\nclass Replaced:\n    version = 2\ndef f(): return 'f'")
    cell = """
        import inspect
        class Own:
            pass
        [inspect.getsource(each) for each in (Kept, Replaced, f, Own)]
    """
    assert notebook.launch(cell) == [
        "class Kept:\n    def f(self): pass\n",
        "class Replaced:\n    version = 2\n",
        "def f(): return 'f'\n",
        "class Own:\n    pass\n",
    ]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_of_processes_can_use_the_notebooks_definitions(notebook, method):
    notebook.run("import dataclasses\n@dataclasses.dataclass\nclass Item:\n    value: int")
    cell = f"""
        import multiprocessing
        print("once")
        SCALE = 3
        def work(item): return Item(item.value * SCALE)
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            print(pool.map(work, [Item(1), Item(2)]) == [Item(3), Item(6)])
    """
    rank = notebook.start(notebook.pack(cell))
    assert (rank.stdout, rank.stderr) == ("once\nTrue\n", "")
