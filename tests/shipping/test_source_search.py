"""Which of the user's files a launch records."""

import os

import pytest

from nblaunch.shipping import source_search
from nblaunch.shipping.source_search import SourceSearch
from tests.support import write

TREE = {
    **dict.fromkeys(("top.py", "other.py", "lib/far.py", "src/nets/a.py", "src/nets/b.py"), ""),
    **dict.fromkeys(("pkg/__init__.py", "pkg/sub/unused.py", "pkg/env/pyvenv.cfg"), ""),
    **dict.fromkeys(("pkg/env/x.py", "configs/a.yaml", "configs/b.yaml", "my run.yaml"), ""),
    **dict.fromkeys(("out/hparams.yaml", ".keys/a.yaml", "secrets.yaml", "common.sh"), ""),
    **dict.fromkeys(("exp.json", "results.json", "train.json", "train_config.json"), "{}"),
    "LOUD.YAML": "",
    "rows.json": "[1]",
    "recipe.yaml": "base: configs/a.yaml\n_target_: top.Net",
}
PACKAGE = "pkg/__init__.py pkg/sub/unused.py"


def found(text="", language="python", words=(), tree=TREE):
    for name, contents in tree.items():
        write(name, contents)
    search = SourceSearch(os.getcwd(), ["."], os.path.abspath("out"))
    search.add_text(text, language)
    search.add_words(words)
    return " ".join(sorted(map(os.path.relpath, search.complete().files)))


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("import os, top", "top.py"),
        ("def f():\n    from pkg import thing", PACKAGE),
        ("from src.nets.a import Net", "src/nets/a.py"),
        ("from src import nets", "src/nets/a.py src/nets/b.py"),
        ("other = 1  # see top.py", ""),
        ("import_module(name)", "other.py top.py"),
        ("import_module(f'pkg.{name}')", f"other.py {PACKAGE} top.py"),
        ("sys.path.append('lib')\nimport far", "lib/far.py"),
        ("exec(open('top.py').read())", "top.py"),
        ("open('recipe.yaml')", "configs/a.yaml recipe.yaml top.py"),
        ("open('LOUD.YAML')", "LOUD.YAML"),
        ("open('my run.yaml')", "my run.yaml"),
        ("Path(__file__).parent / 'configs' / 'a.yaml'", "configs/a.yaml"),
        ("join(root, 'configs', 'a.yaml')", "configs/a.yaml"),
        (
            "f'{root}/configs/{name}.yaml'",
            "configs/a.yaml configs/b.yaml my run.yaml recipe.yaml top.py",
        ),
        ("@hydra.main(config_path='configs')", "configs/a.yaml configs/b.yaml"),
        ("'exp.json', 'train_config.json'", "exp.json train_config.json"),
        ("'results.json', 'train.json', 'rows.json', 'out/hparams.yaml'", ""),
        ("'.keys/a.yaml', 'secrets.yaml'", ""),
    ],
)
def test_python_names_its_modules_and_configs_but_not_its_data(text, files):
    assert found(text) == files


@pytest.mark.parametrize(
    ("text", "files"),
    [
        (
            'source "$ROOT/common.sh"\ntorchrun $ROOT/top.py --c=exp.json',
            "common.sh exp.json top.py",
        ),
        ("torchrun -m pkg.train", PACKAGE),
        ("cat > exp.json\necho | tee recipe.yaml", ""),
    ],
)
def test_bash_names_what_it_reads_but_not_what_it_writes(text, files):
    assert found(text, "bash") == files


def test_a_flag_tells_a_config_from_data():
    assert found(words=["--config", "train.json", "--data_file=exp.json"]) == "train.json"


def test_a_relative_import_is_followed_without_an_init_file():
    tree = {"a/b/c.py": "from ..d import e\nfrom . import f", "a/d.py": "", "a/b/f.py": ""}
    assert found("import a.b.c", tree=tree) == "a/b/c.py a/b/f.py a/d.py"


def test_a_link_that_leads_back_to_its_package_ends_the_search():
    write("pkg/__init__.py", "")
    os.symlink("..", "pkg/loop")
    assert found("import pkg", tree={}) == "pkg/__init__.py"


def test_an_edit_at_once_is_seen_though_it_keeps_the_size():
    for module in ("a", "b", "a"):
        tree = {"top.py": f"import {module}", "a.py": "", "b.py": ""}
        assert found("import top", tree=tree) == f"{module}.py top.py"


def test_the_number_of_files_is_bounded(monkeypatch):
    monkeypatch.setattr(source_search, "MAX_FILES", 1)
    assert found("import pkg") == "pkg/__init__.py"


def test_the_machines_own_config_files_are_not_the_users(monkeypatch):
    path = write("../etc/nccl.conf", "NCCL_DEBUG=WARN").resolve()
    assert found(f"open('{path}')") == "../etc/nccl.conf"
    monkeypatch.setattr(source_search, "_SYSTEM_FOLDERS", (f"{path.parent}/",))
    assert found(f"open('{path}')") == ""
