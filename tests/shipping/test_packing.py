import __future__

import builtins
import shutil
import subprocess
import sys
from textwrap import dedent

import pytest

from nblaunch.errors import LaunchError
from nblaunch.shipping.contents import CodeManifest, shipped_text
from nblaunch.shipping.packing import pack_function

# An earlier cell, and a launched cell that gives the same on a rank as it does in the kernel.
CASES = {
    "globals shared with the cell": (
        "count = 0\ndef bump():\n    global count\n    count += 1",
        "bump(); bump(); got = count",
    ),
    "a global that the cell assigns": ("def f(): return rate", "rate = 3; got = f()"),
    "one value under two names": ("a = []; b = {'a': a}", "a.append(1); got = b"),
    "mutual recursion": (
        "def even(n): return n == 0 or odd(n - 1)\ndef odd(n): return n > 0 and even(n - 1)",
        "got = even(6)",
    ),
    "a shared closure": (
        """
        def make():
            n = 0
            def up():
                nonlocal n
                n += 1
            def read(): return n if up else read
            return up, read
        up, read = make()
        """,
        "up(); got = read()",
    ),
    "a submodule": ("import xml.dom.minidom", "got = xml.dom.minidom.parseString('<a/>').toxml()"),
    "dataclasses": (
        """
        from dataclasses import asdict, dataclass, field, fields, replace, MISSING
        @dataclass(frozen=True, slots=True)
        class Config:
            name: str
            sizes: list = field(default_factory=list)
        config = Config('a')
        """,
        """
        got = asdict(replace(config, name='b')), Config('c'), config
        got += fields(Config)[0].default is MISSING, hasattr(config, '__dict__')
        """,
    ),
    "enums": (
        """
        import enum
        class Size(enum.Enum):
            SMALL = (1, 2)
            def __init__(self, width, depth): self.width = width
        class Mode(enum.IntFlag):
            A = 1
            B = 2
        size = Size.SMALL
        """,
        "got = size is Size.SMALL, size.width, size, Mode.A | Mode.B",
    ),
    "named tuples": (
        """
        import collections, typing
        Point = collections.namedtuple('P', 'x y', defaults=[5])
        class Pair(typing.NamedTuple):
            a: int
        """,
        "got = Point(1), Pair(2)._replace(a=3), type(Point(1))",
    ),
    "abstract and generic classes": (
        """
        import abc, typing
        T = typing.TypeVar('T'); P = typing.ParamSpec('P'); Id = typing.NewType('Id', int)
        class Base(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def f(self, g: typing.Callable[P, T]) -> Id: ...
            class Inner: pass
        class Real(Base[int]):
            def f(self): return Id(super().__hash__ is not None)
        """,
        "got = Real().f(), Base.__abstractmethods__, Base.Inner, Base.Inner.__qualname__",
    ),
    "a metaclass and a subclass hook": (
        """
        class Sized(type):
            def __new__(cls, name, bases, body, **keywords):
                return super().__new__(cls, name, bases, body | {'size': body['N'] * 2}, **keywords)
        class Base(metaclass=Sized):
            N, names = 0, []
            def __init_subclass__(cls, *, label): cls.names.append(label)
        class First(Base, label='first'): N = 1
        """,
        "class Second(First, label='second'): N = 2\ngot = First.size, Second.size, Base.names",
    ),
    "functools": (
        """
        import contextlib, functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @contextlib.contextmanager
        def inside(): yield fib(5)
        @functools.singledispatch
        def name(x): return 'other'
        name.register(int, lambda x: 'int')
        class Lazy:
            @functools.cached_property
            def value(self): return 4
        """,
        "with inside() as five: got = five, fib(20), name(1), name(''), Lazy().value",
    ),
    "plain pickle by name": (
        "import pickle\nclass Hidden: pass\ndef make(): return 1\nthings = [Hidden(), make]",
        "got = type(pickle.loads(pickle.dumps(things))[0])",
    ),
    "a __setstate__ that uses a global": (
        """
        SCALE = 3
        class State:
            def __getstate__(self): return 1
            def __setstate__(self, state): self.value = state * SCALE
        state = State(); state.value = 3
        """,
        "got = state.value",
    ),
    "quoted annotations": (
        "import typing\nfrom typing import Optional\nclass Args:\n    lr: 'Optional[float]'",
        "got = typing.get_type_hints(Args)",
    ),
    "the process's own random generator": (
        "import random\nfrom random import randint",
        "random.seed(1); got = randint(0, 10**9)",
    ),
    "the process's own environment": (
        "import os\nfrom os import environ",
        "got = environ is os.environ",
    ),
    "an exception": (
        "class Early(Exception): pass\ndef f(): raise Early(1)",
        "try: f()\nexcept Early as error: got = error.args",
    ),
}


@pytest.mark.parametrize(("earlier", "cell"), CASES.values(), ids=CASES)
def test_a_cell_gives_on_a_rank_what_it_gives_in_the_kernel(notebook, earlier, cell):
    notebook.run(earlier)
    before = dict(notebook.names)
    got = notebook.launch(dedent(cell) + "\ngot")
    assert notebook.names == before
    notebook.run(cell)
    assert got == notebook.names["got"]


@pytest.mark.parametrize(
    ("earlier", "cell", "message"),
    [
        ("f = open(sys.executable, 'rb'); f.close()", "f.read()", "`f` is a file object"),
        ("log = {'a': [threading.Lock()]}", "log", r"`log\['a'\]\[0\]` is a lock"),
        ("g = (i for i in [])", "next(g)", "`g` is a generator.*list of its items"),
        (
            "class Data: pass\ndata = Data(); data.lock = threading.RLock()\ndef train(): data",
            "train()",
            r"`data.lock` \(which `train` uses\) is a lock",
        ),
        (
            "lock = threading.Lock()\nclass A:\n    def f(self): lock\na = A()",
            "a",
            r"`lock` \(which `A.f` uses\) is a lock",
        ),
        ("import ipywidgets; w = ipywidgets.IntSlider()", "w.value", "`w` is a widget"),
        (
            "class A:\n    def __reduce__(self): raise ValueError('no')\nitems = [1, A()]",
            "items",
            r"`items\[1\]` is .*ValueError: no",
        ),
        (
            "import torch; m = torch.nn.Sequential(torch.nn.ReLU()); m[0].f = threading.Lock()",
            "m",
            "`m.0.f` is a lock",
        ),
        (
            "import torch; n = torch.nested.nested_tensor([torch.ones(1)], requires_grad=True)",
            "n",
            r"`n` is a nested tensor.*detach",
        ),
        ("import weakref; r = [weakref.ref(sys)]", "r", r"`r\[0\]` is .*Create it"),
    ],
)
def test_a_value_that_cannot_be_sent_is_named_with_the_path_to_it(notebook, earlier, cell, message):
    notebook.run("import sys, threading\n" + earlier)
    with pytest.raises(LaunchError, match=message):
        notebook.pack(cell)


@pytest.mark.parametrize(
    "cell",
    [
        "model = 2\nevaluate()",
        "for model in [2]:\n    got = evaluate()\ngot",
        "if True:\n    model = 2\nevaluate()",
        "def main():\n    global model\n    model = 2\n    return evaluate()\nmain()",
    ],
)
def test_the_kernels_value_need_not_be_sendable_if_the_cell_makes_its_own(notebook, cell):
    notebook.run("model = (i for i in [])\ndef evaluate(): return model")
    assert notebook.launch(cell) == 2


def test_what_the_cell_does_not_reach_is_not_sent(notebook):
    notebook.run("model = other = bytes(10**6)\ndef evaluate(): return model")
    code = notebook.pack("model = 1\nevaluate()")
    assert sum(file.stat().st_size for file in code.iterdir()) < 10_000


def test_a_global_goes_along_if_any_branch_can_read_the_kernels(notebook):
    notebook.run("model = 1\ndef evaluate(): return model\ndef outer(): return evaluate()")
    assert notebook.launch("if False:\n    model = 2\n    evaluate()\nouter()") == 1


def test_a_value_that_was_left_out_is_explained_if_the_cell_does_need_it(notebook):
    notebook.run("items = (i for i in [])")
    rank = notebook.start(notebook.pack("if False:\n    items = []\nitems"))
    assert "NameError" in rank.stderr and "`items` is a generator" in rank.stderr


def test_display_prints_on_a_rank(notebook, monkeypatch):
    monkeypatch.setattr(builtins, "display", object(), raising=False)
    assert notebook.start(notebook.pack("display([1])")).stdout == "[1]\n"


def test_the_notebooks_future_flags_hold(notebook):
    flags = __future__.annotations.compiler_flag
    assert notebook.launch("def f(x: Later): pass\nf.__annotations__", future_flags=flags) == {
        "x": "Later"
    }


def test_a_function_is_called_with_its_arguments(notebook):
    notebook.run("SCALE = 3\nasync def train(a, b): return (a + b) * SCALE")
    code = notebook.new_code_folder()
    pack_function(notebook.names["train"], [1, 2], code)
    assert notebook.result_of(code) == 9
    assert "async def train" in shipped_text(code)


def test_an_argument_that_cannot_be_sent_is_named(notebook):
    with pytest.raises(LaunchError, match=r"`args\[1\]` is a generator"):
        pack_function(print, [1, (i for i in [])], notebook.new_code_folder())


@pytest.fixture
def library(notebook, monkeypatch):
    """Modules of the user's own, in a folder that only the kernel's sys.path has."""
    folder = notebook.folder / "library"
    (folder / "own_package").mkdir(parents=True)
    (folder / "own_package" / "__init__.py").write_text("")
    (folder / "own_package" / "part.py").write_text("SIZE = 1\n")
    (folder / "own_model.py").write_text("import own_package.part\ndef size(): return 1\n")
    (folder / "own_unused.py").write_text("")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    notebook.run("import own_unused\nfrom own_model import size")
    yield folder
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_a_code_folder_lists_the_modules_and_the_text_that_its_cell_uses(notebook, library):
    notebook.run("import json\ndef dump(): return json.dumps('EARLIER')")
    code = notebook.pack("import csv\nsize(), dump()")
    assert CodeManifest.read(code).packages == ["csv", "json", "own_model"]
    reached = [str(file.relative_to(library)) for file in CodeManifest.read(code).local_modules()]
    assert reached == ["own_model.py", "own_package/__init__.py", "own_package/part.py"]
    assert "EARLIER" in shipped_text(code) and "import csv" in shipped_text(code)


def test_the_rest_of_a_definitions_cell_is_not_sent(notebook):
    notebook.run("TOKEN = 'secret'\n@staticmethod\ndef f(\n): pass\nOTHER = 'secret'")
    assert shipped_text(notebook.pack("f")) == "@staticmethod\ndef f(\n): pass\n\nf"


def test_a_moved_folder_runs_under_a_plain_script(notebook):
    notebook.run("class Net:\n    def size(self): return 7")
    cell = "import inspect\nprint(Net().size(), inspect.getsource(Net))"
    shutil.move(notebook.pack(cell), notebook.folder / "moved")
    script = notebook.folder / "train.py"
    script.write_text(f"from nblaunch.shipping import restore\nrestore('moved')\n{cell}")
    output = subprocess.check_output([sys.executable, script], cwd=notebook.folder, text=True)
    assert output.startswith("7 class Net:")


def test_packing_imports_neither_torch_nor_ipython(tmp_path):
    program = """
        import pathlib, sys
        from nblaunch.shipping import packing, results
        packing.pack_cell("x", {"x": [lambda: 1]}, pathlib.Path(sys.argv[1]))
        print({"torch", "numpy", "IPython"} & set(sys.modules))
    """
    output = subprocess.check_output([sys.executable, "-c", dedent(program), tmp_path], text=True)
    assert output == "set()\n"


def test_an_assignment_in_a_module_that_the_ranks_import_is_noticed(notebook, library):
    notebook.run("import own_package.part as part, sys\npart.SIZE = 2\nsys.argv = sys.argv")
    notebook.run("own_unused.SIZE = 2\nclass Own: pass\nOwn.size = 2")
    direct, indirect, repeated, unrelated = (
        CodeManifest.read(notebook.pack(cell)).patches
        for cell in ("part.SIZE, sys, Own", "size()", "part.SIZE = 2", "1")
    )
    assert len(direct) == 1 and "`part.SIZE`, but the ranks import own_package.part" in direct[0]
    assert (indirect, repeated, unrelated) == (direct, [], [])
