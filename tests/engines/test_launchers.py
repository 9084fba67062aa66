import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from nblaunch.engines import flags
from nblaunch.engines.launchers import LAUNCHERS, TORCHRUN, is_launcher_call, recognise
from tests.support import write


@pytest.mark.parametrize(
    ("line", "engine"),
    [
        ("torchrun a.py", "torchrun"),
        ("/opt/env/bin/torchrun a.py", "torchrun"),
        ("python3.11 -u -W ignore -m torch.distributed.run a.py", "torchrun"),
        ("/usr/bin/python -mtorch.distributed.launch a.py", "torchrun"),
        ("python /opt/env/bin/accelerate launch a.py", "accelerate"),
        ("python -m accelerate.commands.launch a.py", "accelerate"),
        ("accelerate-launch a.py", "accelerate"),
        ("deepspeed a.py", "deepspeed"),
    ],
)
def test_a_launcher_is_known_by_any_path_and_as_a_module(line, engine):
    call = recognise(line.split())
    assert (call.launcher.engine, call.rest) == (engine, ("a.py",))
    assert is_launcher_call(line.split())


@pytest.mark.parametrize(
    "line",
    [
        *("", "python", "python -m", "python -W", "accelerate", "accelerate config"),
        *("torchrun --help", "python -m pip install deepspeed", "python a.py torchrun"),
    ],
)
def test_other_commands_are_no_launcher_calls(line):
    assert not is_launcher_call(line.split())


@pytest.mark.parametrize(
    ("flag", "arity"),
    [("--standalone", 0), ("--rdzv_id", 1), ("--use-fsdp", 0), ("-r", 1), ("--stand", None)],
)
def test_a_launchers_flag_has_its_own_arity_on_the_line(flag, arity):
    assert flags.launcher_arity(flag) == arity


def test_every_flag_of_the_installed_launchers_is_read_in_both_spellings():
    modules = {launcher.parser or launcher.module: launcher for launcher in LAUNCHERS}
    script = Path(flags.__file__).with_name("dump_flags.py")
    output = subprocess.check_output([sys.executable, script, *modules])
    for module, described in json.loads(output.splitlines()[-1]).items():
        launcher = modules[module]
        parser = flags.parser_of(launcher, sys.executable, version(launcher.package))
        assert len(described["flags"]) > 15
        for name, flag in described["flags"].items():
            for typed in flag["spellings"]:
                for word in (typed, typed[:2] + typed[2:].replace("-", "_")):
                    _, rest = parser.split([word, *["x"] * flag["arity"], "run", "--a"])
                    assert (parser.name_of(word), rest) == (name, ["run", "--a"])


def test_another_version_is_asked_once_and_then_read_from_disk(folder, monkeypatch):
    write("torch-9.0.dist-info/METADATA", "Name: torch\nVersion: 9.0\n")
    write("torch/__init__.py", "")
    launcher = write(
        "torch/distributed/run.py",
        """
        import argparse
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--warp", action="store_true")
            parser.parse_args()
        """,
    )
    for name in ("PYTHONPATH", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(name, os.fspath(folder))
    for _ in range(2):
        flags.parser_of.cache_clear()
        assert list(flags.parser_of(TORCHRUN, sys.executable, "9.0").flags) == ["warp"]
        launcher.unlink(missing_ok=True)
