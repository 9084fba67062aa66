"""An estimate against the real peak of the allocator, in real ranks."""

import pytest

import nblaunch
from nblaunch.compat.versions import ESTIMATE, FSDP2_ON_CPU, TRANSFORMERS_TP
from tests.estimation.models import conv_net, llama
from tests.support import needs

pytestmark = needs(ESTIMATE)

SIZES = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "vocab_size": 2000}


def estimated_and_real(program, *args, **options):
    options = {"nproc": 2, "devices": "cpu", **options}
    job = nblaunch.launch(program, (True, *args), **options)
    real = min(job.results())  # the ranks are alike, but gloo's threads may hold a buffer longer
    return nblaunch.estimate(program, (False, *args), **options), real


@pytest.mark.parametrize(
    ("options", "checkpointing"),
    [
        ({"strategy": "ddp", "precision": "bf16", "grad_accum": 2}, True),
        pytest.param({"strategy": "fsdp"}, False, marks=needs(FSDP2_ON_CPU)),
        pytest.param({"tp": 2}, False, marks=needs(TRANSFORMERS_TP)),
    ],
    ids=["ddp", "fsdp", "tp"],
)
def test_a_transformer_is_within_5_percent(options, checkpointing):
    estimate, real = estimated_and_real(llama, SIZES, (2, 128), checkpointing, **options)
    assert estimate.peak_bytes == pytest.approx(real, rel=0.05)
    assert (estimate.strategy, estimate.notes) == (options.get("strategy"), ())


def test_a_convolutional_net_is_within_25_percent():
    estimate, real = estimated_and_real(conv_net, 16)
    assert estimate.peak_bytes == pytest.approx(real, rel=0.25)
