"""An exported folder repeats a job with no notebook, and holds none of its secrets."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nblaunch
from nblaunch.spec.secrets import MASK
from nblaunch.spec.shellwords import Quoter
from tests.support import TIMEOUT, write

TOKEN = "hf_" + "a1B2" * 8
AWKWARD = 'it\'s $HOME `x` "y"; *'

EARLIER = f"""
import torch
from torch import nn
import train

API_TOKEN = "{TOKEN}"
x = torch.randn(64, 4)

class Net(nn.Linear):
    def loss(self, rows):
        assert API_TOKEN.startswith("hf_")
        return (self(x[rows]) - train.SCALE * x[rows].sum(1, keepdim=True)).square().mean()
"""
CELL = """%%launch -n 2 --lr 0.05 --steps 4 --set note="a b" --wait --as job -- "c d"
import sys
cfg = nblaunch.config()
torch.manual_seed(0)
model = Net(4, 1)
wrapped = cfg.wrap(model)
optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr)
for step in range(cfg.steps):
    loss = model.loss(slice(step + cfg.rank, None, 8))
    loss.backward()
    optimizer.step()
    print(f"<{cfg.rank} {step} {loss.item()} {cfg.params['note']} {sys.argv[1:]}>\\n", end="")
"""
ECHO = "import os, sys\nprint(f'<{sys.argv[1:]} {os.environ.get(\"NOTE\")}>')"


def results(text):
    return sorted(re.findall(r"<[^<>\n]*>", text))


def repeat(job, **env):
    """Export it, move the folder, and run it from elsewhere."""
    moved = shutil.move(job.export("out"), Path("it's moved").absolute())
    return run(moved, **env)


def run(folder, **env):
    return subprocess.run(
        [folder / "run.sh"], cwd="/", env={**os.environ, **env}, capture_output=True, text=True
    )


def all_bytes(folder="it's moved"):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def test_a_cell_gives_the_same_losses_without_the_notebook_or_its_modules(kernel):
    module = write("train.py", "SCALE = 2")
    kernel.run(EARLIER)
    kernel.run(CELL)
    job = nblaunch.attach(kernel.value("job.id"))
    expected, folder = results(job.logs()), job.export("out")
    module.unlink()
    shutil.rmtree(job.dir)
    assert (folder / "train.py").read_text().endswith(CELL.partition("\n")[2])
    assert TOKEN.encode() not in all_bytes(folder)
    done = run(Path(shutil.move(folder, "moved")).absolute(), API_TOKEN=TOKEN)
    assert len(expected) == 8
    assert results(done.stdout) == expected, done.stderr


def test_a_function_is_called_with_its_arguments():
    offset = 3

    async def add(value):
        print(f"<{value + offset}>")

    job = nblaunch.launch(add, [4]).wait(TIMEOUT)
    done = repeat(job)
    assert results(done.stdout) == ["<7>"], done.stderr
    assert "async def add(value):" in Path("it's moved/train.py").read_text()


def test_a_script_gets_its_awkward_words_and_reads_its_secrets_from_variables():
    write("echo.py", ECHO)
    env = {"NOTE": AWKWARD, "WANDB_API_KEY": "abcdef123456"}
    job = nblaunch.launch("echo.py", [AWKWARD, "--hub_token", TOKEN], env=env).wait(TIMEOUT)
    refused = repeat(job, HUB_TOKEN="x")
    assert refused.returncode and "WANDB_API_KEY: set this variable" in refused.stderr
    assert TOKEN.encode() not in all_bytes() and b"abcdef123456" not in all_bytes()
    done = run(Path("it's moved").absolute(), HUB_TOKEN="new one", WANDB_API_KEY="x")
    assert results(done.stdout) == [f"<{[AWKWARD, '--hub_token', 'new one']} {AWKWARD}>"]


@pytest.mark.parametrize("key", [None, TOKEN])
def test_a_command_gets_its_changed_copy_of_a_config(key):
    write("show.py", "import json, sys\nprint(f'<{json.load(open(sys.argv[2]))}>')")
    config = {"train_micro_batch_size_per_gpu": 1, "comet": {"api_key": key}}
    write("ds.json", json.dumps(config))
    job = nblaunch.launch("torchrun -m show --deepspeed_config ds.json", batch_size=4)
    assert job.wait(TIMEOUT).state == "succeeded"
    [shown] = results(repeat(job, API_KEY="mine").stdout)
    assert "'train_micro_batch_size_per_gpu': 4" in shown
    assert ("'api_key': 'mine'" in shown) == bool(key)
    assert TOKEN.encode() not in all_bytes()


def test_a_shell_cell_runs_its_own_steps_with_the_changed_rate(kernel):
    write("echo.py", ECHO)
    cell = f"export NOTE='key {TOKEN}'\ntorchrun echo.py --lr 1 \"$1\"\necho '<after>'"
    kernel.run(f"%%launch --shell --lr 0.5 --wait --as job -- 'a b'\n{cell}")
    done = repeat(nblaunch.attach(kernel.value("job.id")), KEY_SECRET="mine")
    assert results(done.stdout) == ["<['--lr', '0.5', 'a b'] key mine>", "<after>"], done.stderr
    assert TOKEN.encode() not in all_bytes()


def test_the_cli_exports_a_script_file_and_refuses_a_folder_with_files():
    write("run.sh", 'echo "<$0 $1>"')
    job = nblaunch.launch("run.sh", ["a b"]).wait(TIMEOUT)
    Path("empty").mkdir()
    subprocess.run([sys.executable, "-m", "nblaunch", "export", job.id, "empty"], check=True)
    assert results(run(Path("empty").absolute()).stdout) == ["<run.sh a b>"]
    before = all_bytes("empty")
    for taken in ("empty", "run.sh"):
        with pytest.raises(nblaunch.LaunchError, match="not an empty folder"):
            job.export(taken)
    assert all_bytes("empty") == before
    assert sorted(os.listdir()) == ["empty", "run.sh"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text(st.characters(min_codepoint=1, max_codepoint=300)), min_size=1))
def test_any_words_come_back_as_they_were(words):
    text = Quoter({}).command(["x", *words])
    done = subprocess.run(["bash", "-c", f"printf '%s\\0' {text}"], capture_output=True)
    assert done.stdout.decode().split("\0")[1:-1] == words


def test_a_secret_never_takes_the_name_of_an_ordinary_variable():
    quoter = Quoter({})
    text = quoter.command(["--path", f"https://{MASK}@host", f"wandb.api_key={MASK}"])
    assert quoter.needed == ["PATH_SECRET", "WANDB_API_KEY"]
    assert shlex.split(text)[-1] == "wandb.api_key=${WANDB_API_KEY}"
