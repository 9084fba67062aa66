import json
from datetime import timedelta

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nblaunch import OptionError
from nblaunch.spec.codec import decode, encode
from nblaunch.spec.line import option_words, read_line
from nblaunch.spec.options import CLI, MAGICS, OPTIONS, Options


def read(*words, frontend=MAGICS):
    return read_line(words, frontend, {"--standalone": 0, "--rdzv-id": 1}.get)


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("steps", "100_000", 100_000),
        ("steps", "1e5", 100_000),
        ("steps", 1e5, 100_000),
        ("tokens", "1.5B", 1_500_000_000),
        ("warmup", "100", 100),
        ("warmup", "7%", 0.07),
        ("warmup", 0.1, 0.1),
        ("warmup", "1e9-tokens", "1B-tokens"),
        ("time_limit", "1h30m", 5400),
        ("time_limit", "2:00:00", 7200),
        ("time_limit", timedelta(minutes=1), 60),
        ("devices", "[0, 2]", (0, 2)),
        ("devices", 0, (0,)),
        ("device_memory", "80GB", 80 * 10**9),
        ("device_memory", "80 gb", 80 * 10**9),
        ("device_memory", "1.5GiB", 3 * 2**29),
        ("device_memory", "512M", 512 * 10**6),
        ("device_memory", 8e10, 80 * 10**9),
        ("nnodes", "1:4", "1:4"),
        ("nnodes", "2:2", 2),
        ("schedule", "inverse_sqrt", "inverse-sqrt"),
        ("precision", "no", "fp32"),
        (
            "params",
            ["a=1e-3", "b=True", "c=adam", "d=[1]"],
            {"a": 1e-3, "b": True, "c": "adam", "d": [1]},
        ),
        ("params", {"a": numpy.int64(3)}, {"a": 3}),
    ],
)
def test_values_are_read_from_text_or_python(name, given, value):
    found = OPTIONS[name].read(given)
    assert (found, type(found) is int) == (value, type(value) is int and name != "time_limit")


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("steps", bad) for bad in ("0", "-1", "1.5", "nan", "inf", "1e999999999", "", True)],
        *[("lr", bad) for bad in ("-1", "nan", "fast", True)],
        *[("warmup", bad) for bad in ("1.5", "-3%", "nan", "%", "tokens")],
        *[("device_memory", bad) for bad in ("80", "-1GB", "GB", "1.2.3GB", "8 apples", True)],
        ("devices", "0,0"),
        ("nnodes", "4:1"),
        ("hosts", "-oProxyCommand=x"),
        ("env", ["NAME"]),
        ("params", {"model": object()}),
        ("metric", "(unclosed"),
    ],
)
def test_a_bad_value_is_refused_with_what_is_expected(name, given):
    with pytest.raises(OptionError, match=f"^{OPTIONS[name].flag} takes"):
        OPTIONS[name].read(given)


def test_spellings_and_launchers_names_mean_the_same():
    expected = Options(nproc=2, grad_accum=4, precision="bf16")
    assert read("-n2", "--grad-accum", "4", "--precision=bf16").options == expected
    words = "--nproc_per_node=2", "--gradient_accumulation_steps", "4", "--mixed_precision", "bf16"
    assert read(*words).options == expected


def test_auto_is_a_batch_size_until_a_number_replaces_it():
    options = read("--batch-size", "Auto", "--grad-accum", "2").options
    assert (options.batch_size, options.numbers()) == (None, {"grad_accum": 2})
    assert option_words(options) == ["--batch-size", "auto", "--grad-accum", "2"]
    assert options.updated({"batch_size": 8}) == Options(batch_size=8, grad_accum=2)
    assert options.changed({"global_batch_size": 8}).chosen().keys() == {
        "batch_size",
        "global_batch_size",
    }
    with pytest.raises(OptionError, match="or auto, not 'max'"):
        read("--batch-size", "max")
    with pytest.raises(OptionError, match="--grad-accum takes"):
        read("--grad-accum", "auto")


def test_all_after_the_target_is_the_programs():
    line = read("--rdzv-id", "7", "--standalone", "--sbatch", "--time 5", "t.py", "--lr", "1")
    assert line.options == Options(
        sbatch="--time 5", launcher_flags=("--rdzv-id", "7", "--standalone")
    )
    assert line.rest == ("t.py", "--lr", "1")


def test_each_door_has_only_its_own_options():
    assert read("--detach", frontend=CLI).frontend.detach
    with pytest.raises(OptionError, match="Unknown option --detach"):
        read("--detach")
    with pytest.raises(OptionError, match="Did you mean cosine"):
        read("--schedule", "cosin")


TEXT = st.text(st.characters(exclude_characters="\0", codec="utf-8"), min_size=1)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "tokens": st.integers(1, 10**15),
        "lr": st.floats(0, 10),
        "warmup": st.integers(0, 10**6) | st.floats(1e-9, 0.999),
        "devices": st.just("cpu") | st.lists(st.integers(0, 7), min_size=1, unique=True),
        "device_memory": st.integers(1000, 10**13),
        "batch_size": st.just("auto") | st.integers(1, 64),
        "name": TEXT,
        "cold": st.booleans(),
        "node_rank": st.integers(0, 3),
        "env": st.dictionaries(st.sampled_from("AB"), TEXT),
        "params": st.dictionaries(st.sampled_from("ab"), TEXT | st.integers() | st.booleans()),
    },
)


@settings(derandomize=True, database=None, deadline=None)
@given(VALUES)
def test_options_survive_a_line_and_a_saved_spec(values):
    options = Options().updated(values)
    assert read(*option_words(options)).options == options
    assert decode(Options, json.loads(json.dumps(options, default=encode))) == options
