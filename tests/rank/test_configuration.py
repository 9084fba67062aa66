import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import nblaunch
from nblaunch.spec.options import TRAINING


def test_in_a_plain_process_nothing_is_set(rank):
    cfg = nblaunch.config()
    ones = dict.fromkeys(("grad_accum", "tp", "pp", "cp", "ep"), 1)
    assert {name: getattr(cfg, name) for name in TRAINING} == dict.fromkeys(TRAINING) | ones
    assert (cfg.rank, cfg.local_rank, cfg.dp_rank, cfg.attempt) == (0, 0, 0, 0)
    assert (cfg.world_size, cfg.dp, cfg.params) == (1, 1, {})


def test_reading_numbers_and_logging_import_no_torch():
    code = (
        "import nblaunch, sys; nblaunch.log(x=nblaunch.config().dp); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"step=0 x=1\nFalse\n"


def test_ranks_that_share_a_model_share_their_data(rank):
    rank.patch.setenv("WORLD_SIZE", "8")
    dp_ranks = []
    for number in range(8):
        rank.patch.setenv("RANK", str(number))
        dp_ranks.append(rank.start(tp=2, pp=2).dp_rank)
    assert dp_ranks == [0, 0, 1, 1, 0, 0, 1, 1]


def test_what_is_read_is_reported_once(rank):
    cfg = rank.start(lr=0.1, steps=5, params={"a": 1, "b": 2})
    repr(cfg)
    assert (cfg.lr, cfg.lr, cfg.rank, cfg.params["a"], cfg.params.get("c")) == (
        0.1,
        0.1,
        0,
        1,
        None,
    )
    assert rank.read() == ["lr", "params.a"]


@pytest.mark.parametrize(
    "read",
    [dict, json.dumps, pickle.dumps, lambda p: dict(**p), lambda p: p.copy(), lambda p: {} | p],
)
def test_taking_all_params_reads_each(rank, read):
    read(rank.start(params={"a": 1, "b": 2}).params)
    assert rank.read() == ["params.a", "params.b"]


def test_mistakes_name_their_fix(rank):
    cfg = rank.start(params={"dropout": 0.1})
    with pytest.raises(AttributeError, match="Did you mean batch_size"):
        _ = cfg.batchsize
    with pytest.raises(AttributeError, match=r"cfg.params\['dropout'\]"):
        _ = cfg.dropout
    with pytest.raises(KeyError, match="--set width=VALUE"):
        cfg.params["width"]
    with pytest.raises(AttributeError, match="cannot be assigned"):
        cfg.lr = 1


def test_a_config_from_the_kernel_becomes_the_ranks_own(rank):
    shipped = pickle.dumps(nblaunch.config())
    rank.start(lr=0.5)
    assert pickle.loads(shipped).lr == 0.5


def test_the_output_folder_is_created_on_first_use(rank):
    cfg = rank.start(output_dir="a/b")
    assert not Path("a").exists()
    assert cfg.output_dir.is_dir()
