"""YAML and JSON recipes are read, and changed in a copy."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

import nblaunch
from tests.planning.plans import (
    arguments,
    batch,
    copy_of,
    errors,
    gpus,
    numbers,
    plan,
    rank_config,
    warnings,
)
from tests.support import TIMEOUT, write

TRAINER = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": 1e-5,
    "eval_strategy": "no",
}
TRL = "parser = TrlParser(SFTConfig)\nSFTTrainer()"
ON_2 = "torchrun --nproc_per_node 2 train.py"


def recipe(name="sft.yaml", base=TRAINER, **more):
    write(name, (json.dumps if name.endswith(".json") else yaml.safe_dump)({**base, **more}))


def copied(result, name="sft.yaml"):
    return yaml.safe_load(copy_of(result, name))


@pytest.mark.parametrize("form", ["{}", "--config {}", "--config={}", "-c {}", "config={}"])
@pytest.mark.parametrize("name", ["sft.yaml", "sft.json"])
def test_a_recipe_is_read_and_changed_in_a_copy(form, name):
    recipe(name)
    before, line = Path(name).read_text(), f"{ON_2} {form.format(name)}"
    result = plan(line)
    assert (batch(result), result.lr, result.files, result.problems) == ((2, 4, 16), 1e-5, {}, ())
    changed = plan(f"-n 1 --lr 0.5 --steps 7 {line}")
    assert (batch(changed), changed.problems) == ((2, 8, 16), ())
    edits = {"gradient_accumulation_steps": 8, "learning_rate": 0.5, "max_steps": 7}
    assert copied(changed, name) == {**TRAINER, **edits}
    assert arguments(changed) == form.format(*changed.files)
    assert f"{name}: learning_rate: 1e-05 → 0.5" in map(str, changed.changes)
    assert Path(name).read_text() == before


@pytest.mark.parametrize("typed", ["--config sft.yaml --learning_rate ", "sft.yaml learning_rate="])
def test_the_line_wins_over_the_recipe(typed):
    recipe()
    assert plan(f"train.py {typed}0.1").lr == 0.1
    result = plan(f"--lr 0.5 train.py {typed}0.1")
    assert (arguments(result), result.files) == (f"{typed}0.5", {})


def test_values_are_written_in_the_recipes_own_types():
    write("train.py", TRL)
    recipe(max_steps=9, fp16=True, layers=[1])
    options = "--schedule cosine --min-lr 1e-6 --epochs 2 --precision bf16 --output-dir /out"
    result = plan(f"{options} train.py --config sft.yaml", params={"layers": ["a b", 2]})
    assert copied(result) == {
        **TRAINER,
        "layers": ["a b", 2],
        "fp16": False,
        "bf16": True,
        "use_cpu": True,
        "num_train_epochs": 2,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr": 1e-6},
        "output_dir": "/out",
    }
    assert result.problems == ()


def test_a_script_with_one_json_argument_never_gets_a_flag():
    write("train.py", "HfArgumentParser(TrainingArguments).parse_json_file(argv[1])\nTrainer()")
    recipe("args.json", {"output_dir": "out"})
    result = plan("--lr 0.5 --max-restarts 1 train.py args.json")
    assert (arguments(result), copied(result, "args.json")["learning_rate"]) == (*result.files, 0.5)
    assert "NBLAUNCH_TRAINER_OUTPUT" not in result.env


def test_axolotls_keys():
    keys = {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "num_epochs": 4}
    recipe("a.yml", keys, learning_rate=0.1, bf16="auto", save_strategy="epoch", sequence_len=64)
    write("train.py", "import axolotl")
    result = plan(f"-n 1 --epochs 1 {ON_2} a.yml")
    assert (batch(result), result.seq_len, result.precision) == ((2, 6, 12), 64, None)
    assert (copied(result, "a.yml")["num_epochs"], result.problems) == (1, ())


def test_nested_keys_with_references_and_aliases():
    write("t.yaml", """
        batch_size: 2
        epochs: ${rounds}
        rounds: 3
        tag: "1e5"
        optimizer: &adam {lr: 2e-5}
        eval_optimizer: *adam
        model: {lr: "${optimizer.lr}"}
        lr_scheduler: {num_warmup_steps: 10}
        profiler: {warmup_steps: 5}
        max_steps: ${oc.env:STEPS}
        """)  # fmt: skip
    result = plan("train.py --config t.yaml rounds=4")
    assert numbers(result, "lr", "warmup", "epochs", "steps") == (2e-5, 10, 4, None)
    result = plan("--lr 0.5 train.py --config t.yaml")
    changed = copied(result, "t.yaml")
    assert "tag: '1e5'" in copy_of(result, "t.yaml")
    assert (changed["optimizer"], changed["eval_optimizer"]) == ({"lr": 0.5}, {"lr": 2e-5})
    assert (changed["epochs"], changed["model"]) == ("${rounds}", {"lr": "${optimizer.lr}"})


@pytest.mark.parametrize("include", [{"_base_": "base.yaml"}, {"data": {"from": "base.yaml"}}])
@pytest.mark.parametrize(
    ("source", "added"),
    [("", ""), ("OmegaConf.from_cli()", " learning_rate=0.5"), (TRL, " --learning_rate 0.5")],
)
def test_a_recipe_that_names_a_file_beside_it_is_never_copied(include, source, added):
    write("train.py", source)
    write("conf/base.yaml", "seed: 1")
    recipe("conf/sft.yaml", **include)
    result = plan("--lr 0.5 train.py --config conf/sft.yaml")
    assert (arguments(result), result.files) == (f"--config conf/sft.yaml{added}", {})
    assert rank_config(result).pending == (() if added else ("lr",))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.json", '[{"text": "a"}]'),
        ("data.json", '{"text": 1}\n{"lr": 2}'),
        ("data.json", '{"steps": 4}'),
        ("data.json", '{"architectures": ["A"], "batch_size": 1}'),
        ("data.yaml", "names: [cat, dog]\nepochs: [1, 2]"),
        ("data.yaml", "- a\n- b"),
        ("data.yaml", "a: &a {b: *a, c: *a, d: *a, e: *a}"),
        ("data.yaml", ""),
    ],
)
def test_a_file_that_is_no_recipe_is_left_alone(name, text):
    write(name, text)
    result = plan(f"train.py {name} --config absent.yaml")
    assert (result.problems, result.dialect, result.files) == ((), None, {})


def test_a_recipe_that_only_its_program_can_parse_is_a_warning():
    write("h.yaml", "lr: 0.1\nmodel: !new:nets.Net\n")
    result = plan("train.py h.yaml")
    assert (result.lr, errors(result), "h.yaml, line 2" in warnings(result)) == (None, "", True)


def test_of_two_recipes_none_is_read_and_set_may_choose_one():
    recipe()
    recipe("b.yaml", learning_rate=0.3)
    assert plan("train.py --config sft.yaml --config b.yaml").lr is None
    assert plan("--set config=b.yaml train.py --config sft.yaml").lr == 0.3


def test_a_recipe_leads_to_its_deepspeed_file_and_to_the_copy_of_that():
    recipe(deepspeed="ds.json")
    recipe("ds.json", {"zero_optimization": {"stage": 2}})
    assert plan("train.py sft.yaml", gpus(1)).strategy == "zero2"
    result = plan("--strategy zero3 train.py sft.yaml", gpus(1))
    assert json.loads(result.files[copied(result)["deepspeed"]])["zero_optimization"]["stage"] == 3


@pytest.mark.parametrize("name", ["sft.yaml", "sft.json"])
def test_an_export_carries_the_copy_and_no_record_has_its_secrets(name):
    recipe(name, hub_token="first-secret", env={"DB_PASSWORD": "two words, more"}, pad_token="<p>")
    write("train.py", "import sys, shutil\nshutil.copy(sys.argv[1], 'seen')")
    job = nblaunch.launch(f"train.py {name}", lr=0.5, params={"hub_token": "third-secret"})
    assert job.wait(TIMEOUT).state == "succeeded", job.logs()
    seen = yaml.safe_load(Path("seen").read_text())
    assert (seen["learning_rate"], seen["hub_token"]) == (0.5, "third-secret")
    folder = job.export("exported")
    for file in (job.run.manifest_file, job.run.sources, *filter(Path.is_file, folder.rglob("*"))):
        assert not re.search(r"-secret|\btwo words|words, more", file.read_text()), file
    Path("seen").unlink()
    secrets = {"HUB_TOKEN": "third-secret", "DB_PASSWORD": "two words, more"}
    subprocess.run([folder / "run.sh"], env={**os.environ, **secrets}, check=True)
    assert yaml.safe_load(Path("seen").read_text()) == seen


def test_trl_runs_the_global_batch_that_was_asked_for():
    pytest.importorskip("trl")
    write("train.py", """
        from trl import SFTConfig, TrlParser
        (args,) = TrlParser(SFTConfig).parse_args_and_config()
        passes = args.gradient_accumulation_steps  # of SFTTrainer()
        print("batch", args.per_device_train_batch_size * passes * args.world_size)
        """)  # fmt: skip
    recipe(use_cpu=True)
    assert batch(plan("-n 2 -m trl.scripts.sft --config sft.yaml")) == (2, 4, 16)
    job = nblaunch.launch("train.py --config sft.yaml", nproc=2, global_batch_size=32)
    assert job.wait(TIMEOUT).state == "succeeded", job.logs()
    assert job.logs().count("batch 32") == 2
