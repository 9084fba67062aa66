from pathlib import Path

import pytest

from nblaunch.forkserver.first_imports import first_imports
from tests.support import write


def found(source, function=""):
    names = first_imports([(Path("t.py").absolute(), source.encode())], [Path.cwd()], function)
    return {name for name in names if name.startswith("lib")}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from lib.a import b", {"lib", "lib.a", "lib.a.b"}),
        ("try:\n    import lib\nexcept ImportError:\n    import lib2", {"lib"}),
        ("\ufeffprint(1)\r\nimport lib\r\nset_seed(1)\r\nimport lib2", {"lib"}),
        ("if fast:\n    import lib", set()),
        ("def later():\n    import lib", set()),
        ("def f():\n    set_seed(0)\nimport lib", {"lib"}),
        ("sys.path.insert(0, 'mine')\nimport lib", set()),
        ("torch.load = mine\nimport lib", set()),
        ("load_dotenv()\nimport lib", set()),
        ("import lib\n(", set()),
    ],
)
def test_an_import_is_first_if_it_always_runs_before_anything_is_changed(source, expected):
    assert found(source) == expected


def test_the_body_of_a_launched_function_counts():
    source = "def other():\n    import lib2\ndef train():\n    import lib"
    assert found(source, function="train") == {"lib"}


def test_the_users_modules_are_followed_in_their_order():
    write("own/__init__.py", "from .model import Net")
    write("own/model.py", "import own, lib")
    write("seeding.py", "import lib2\nrandom.seed(0)")
    write("rare.py", "import lib3")
    assert found("if x:\n    import rare\nimport own, seeding, lib4") == {"lib", "lib2"}
