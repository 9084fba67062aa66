"""Libraries that a job was slow to import are preloaded for the programs that import them."""

import json
import os
import shutil

import pytest

import nblaunch
from nblaunch.forkserver.client import start_forkserver
from tests.cells import run_cell, succeeded
from tests.forkserver.starts import linux_only, other_environment, warm
from tests.support import write

pytestmark = linux_only

SLOW = "import _thread, os, random, signal, tempfile, time, torch\ntime.sleep(0.25)\n"
# What a library does at its import, and how supervisor.log puts it.
UNFIT = {
    "threads": (
        "_thread.start_new_thread(time.sleep, (99,))",
        "starts threads",
    ),
    "rank": ("RANK = os.environ.get('RANK')", "reads RANK"),
    "seeds": ("torch.manual_seed(1)", "seeds or draws random numbers"),
    "seeds_random": ("random.seed(1)", "seeds `random`"),
    "file": ("LOG = open(os.devnull)", "keeps a file or a socket open"),
    "signal": ("signal.signal(signal.SIGUSR1, print)", "handles a signal"),
    "folder": ("FOLDER = tempfile.TemporaryDirectory()", "keeps a temporary folder"),
    "crashes": ("'RANK' in os.environ or os._exit(1)", "does not finish"),
}
LIBRARIES = {
    "patches/__init__": "torch.patched = True",
    "patches/more": "torch.patched_more = True",
    "reads": "TOPIC, HERE = os.environ.get('TOPIC'), os.getcwd()",
    "fit": "",
    **{f"unfit_{name}": code for name, (code, _) in UNFIT.items()},
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("env")
    site = other_environment(folder)
    for name, code in LIBRARIES.items():
        write(site / f"{name}.py", SLOW + code)
    yield folder / "other/bin/python"
    shutil.rmtree(folder)


@pytest.fixture
def run(python):
    """Runs a program from a script. Gives the modules that it had before its first line."""

    def run(program, value="None", before="", **options):
        report = f"print(json.dumps([loaded, {value}]))"
        write("t.py", f"import json, sys\nloaded = list(sys.modules)\n{program}\n{report}")
        script = write("run.sh", f"{before} {python} -m torch.distributed.run --standalone t.py")
        run.job = succeeded(nblaunch.launch(script, **options))
        assert run.job.status().start == "warm", run.job.status().cold_because
        loaded, value = json.loads(run.job.logs(rank=0).splitlines()[-1])
        return {name for name in loaded if name.split(".")[0] in NAMES}, value

    return run


NAMES = {"own", *(name.split("/")[0] for name in LIBRARIES)}


def test_a_slow_library_is_preloaded_for_the_next_job_and_the_users_own_module_never(run):
    write("own.py", f"{SLOW}import fit")
    run("import own")
    assert run("import own")[0] == {"fit"}


def test_a_program_gets_no_library_that_it_does_not_always_import(run):
    seen = "[hasattr(sys.modules['torch'], name) for name in ('patched', 'patched_more')]"
    run("import patches.more")
    assert run("import patches.more", seen) == ({"patches", "patches.more"}, [True, True])
    assert run("", seen) == (set(), [False, False])
    conditional = "import os, patches\nif 'MORE' in os.environ:\n    import patches.more"
    assert run(conditional, seen, before="MORE=1")[1] == [True, True]
    assert run(conditional, seen) == ({"patches"}, [True, False])


def test_a_library_has_read_the_variables_and_the_folder_of_this_job(run, folder):
    seen = "[reads.TOPIC, reads.HERE]"
    (folder / "sub").mkdir()
    run("import reads")
    assert run("import reads", seen, before="TOPIC=a") == ({"reads"}, ["a", str(folder)])
    program = "import os\nos.environ['TOPIC'] = 'b'\nimport reads"
    assert run(program, seen, before="TOPIC=a") == (set(), ["b", str(folder)])
    write("sub/t.py", f"import json, reads\nprint(json.dumps([[], {seen}]))")
    assert run("", before="cd sub; TOPIC=a")[1] == ["a", str(folder / "sub")]


def test_a_module_of_the_users_wins_over_a_preloaded_library(run):
    run("import fit")
    write("fit.py", "MINE = True")
    assert run("import fit", "fit.MINE") == (set(), True)


def test_a_library_that_fails_a_check_is_left_out_and_the_others_are_not(run):
    program = "".join(f"import unfit_{name}\n" for name in UNFIT) + "import fit"
    run(program)
    for _ in UNFIT:  # a launch waits for one attempt at most
        if loaded := run(program)[0]:
            break
    assert loaded == {"fit"}
    run("")
    log = run.job.run.supervisor_log.read_text()
    for name, (_, effect) in UNFIT.items():
        assert f"unfit_{name} is not preloaded, since its import {effect}" in log


def test_a_preloaded_lightning_knows_each_ranks_number():
    pytest.importorskip("lightning")  # first, since it sets variables that choose the forkserver
    earlier = "import lightning\nclass Model(lightning.LightningModule): ...\nmodel = Model()"
    cell = """
        import gc
        from lightning.pytorch.utilities import rank_zero_only
        from torchmetrics.utilities.prints import rank_zero_only as for_metrics
        base = type(model).__base__
        inherited = all(each is not base for each in gc.get_objects())  # those have been frozen
        inherited, rank_zero_only.rank, for_metrics.rank
        """
    warm(print).wait()
    start_forkserver(os.environ, ["transformers"])  # which a part of Lightning imports
    run_cell(cell, earlier, nproc=2)
    assert run_cell(cell, earlier, nproc=2).results() == [(True, 0, 0), (True, 1, 1)]
