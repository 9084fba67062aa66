"""`discard_outputs` changes the process that calls it, so each test has one of its own."""

import subprocess
import sys

import pytest

from tests.support import write


def run(folder, source):
    start = "import pathlib\nfrom nblaunch.estimation.outputs import discard_outputs\n"
    start += f"discard_outputs(pathlib.Path({str(folder.parent / 'discarded')!r}))\n"
    program = write(folder.parent / "program.py", source)
    subprocess.run([sys.executable, "-c", start + program.read_text()], check=True)
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_data_is_saved_and_checkpoints_leave_the_earlier_ones_alone(folder):
    for name in ("last.pt", "old.pt"):
        write(name, "earlier")
    files = run(
        folder,
        """
        import os, torch
        torch.save(torch.arange(3), "data.pt")
        model = torch.nn.Linear(2, 2)
        torch.save(model.state_dict(), "first.pt")
        optimizer = torch.optim.SGD(model.parameters())
        with open("last.pt", "wb") as file:
            torch.save({"step": 1}, file)
        torch.save({"step": 2}, "last.tmp")
        os.replace("last.tmp", "last.pt")
        os.remove("old.pt")
        assert torch.load("last.pt") == {"step": 2} and len(torch.load("data.pt")) == 3
        """,
    )
    assert files.pop("data.pt") and files == {"last.pt": b"earlier", "old.pt": b"earlier"}


def test_no_tracker_keeps_a_run(folder):
    for tracker in ("wandb", "mlflow", "tensorboard"):
        pytest.importorskip(tracker)
    source = """
        import mlflow, wandb
        from torch.utils.tensorboard import SummaryWriter
        wandb.init(mode="offline").log({"loss": 1})
        mlflow.set_tracking_uri("mlruns")
        mlflow.set_experiment("trial")
        mlflow.log_metric("loss", 1)
        with SummaryWriter("runs") as writer:
            writer.add_scalar("loss", 1)
    """
    assert run(folder, source) == {}
