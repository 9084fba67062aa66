"""Unedited programs, as tutorials write them, estimated for devices that are not here."""

import json

import pytest

import nblaunch
from nblaunch.compat.versions import ESTIMATE, TRAINER_FSDP2
from nblaunch.spec.codec import from_json, to_json
from tests.support import needs, needs_deepspeed, write

pytestmark = needs(ESTIMATE)

MIB = 1 << 20


def test_a_plain_loop_has_the_parts_and_the_flops_of_its_arithmetic(estimate_cell, folder):
    estimate = estimate_cell(
        """
        from torch.utils.data import DataLoader
        model = nblaunch.config().wrap(nn.Linear(1024, 1024, bias=False))
        optimizer = torch.optim.AdamW(model.parameters())
        for step, x in enumerate(DataLoader(torch.randn(256, 1024), 8, shuffle=True)):
            print(step, file=open("steps.txt", "a"))
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
        nproc=2,
        batch_size=32,
        seq_len=7,
        device_memory="16MB",
    )
    parts = {name: size // MIB for name, size in estimate.parts.items()}
    # The other bytes are DDP's bucket, two results within AdamW's step, and the data.
    assert parts == {"weights": 4, "gradients": 4, "optimizer": 8, "activations": 0, "other": 13}
    assert estimate.flops_per_step == 2 * (2 * 32 * 1024 * 1024)
    assert estimate.settings() == "2 cpu ranks, ddp, fp32, batch size 32, accumulation 1"
    assert (estimate.fits, estimate.allowance_bytes) == (False, 0)
    assert [note.partition(".")[0] for note in estimate.notes] == ["No effect from --seq-len 7"]
    assert (folder / "steps.txt").read_text().split() == ["0", "1"]
    assert from_json(nblaunch.Estimate, to_json(estimate)) == estimate
    assert list(nblaunch.jobs(all=True)) == []


CUDA_TUTORIAL = """
    import math, os, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device(rank))
    assert (dist.get_world_size(), os.environ["CUDA_VISIBLE_DEVICES"]) == (16, "")
    layers = nn.Linear(64, 1 << 15), nn.Dropout(), nn.Linear(1 << 15, 1 << 15)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(rank), device_ids=[rank])
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    data = TensorDataset(torch.randn(1 << 12, 64), torch.randint(10, [1 << 12]))
    loader = DataLoader(data, 16, sampler=DistributedSampler(data), num_workers=2, pin_memory=True)
    best, correct = math.inf, 0
    dist.barrier()
    for x, y in loader:
        x, y = x.cuda(non_blocking=True), y.to("cuda")
        with torch.autocast("cuda"):
            out = torch.compile(model)(x)
            loss = nn.functional.cross_entropy(out, y)
        if torch.isfinite(loss):
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        correct += (out.argmax(1) == y).sum().item()
        print(f"{loss:.3f}", loss.detach().cpu().numpy(), torch.cuda.max_memory_allocated())
        if loss.item() < best:
            best = loss.item()
            torch.save(model.state_dict(), "best.tmp")
            os.replace("best.tmp", "best.pt")
"""


def test_a_bash_scripts_cuda_code_is_estimated_for_nodes_that_are_not_here(folder):
    write("train.py", CUDA_TUTORIAL)
    write("run.sh", "GPUS=8\ntorchrun --nnodes 2 --nproc-per-node $GPUS --master-addr a train.py")
    write("best.pt", "of an earlier job")
    estimate = nblaunch.estimate("run.sh")
    # AdamW steps all weights at once on a GPU, which takes as much again as DDP's buckets.
    parts = {name: round(size / (4 << 30), 1) for name, size in estimate.parts.items()}
    assert parts == {"weights": 1, "gradients": 1, "optimizer": 2, "activations": 0, "other": 2}
    assert estimate.settings() == "16 cuda ranks, ddp, fp16, batch size 16, accumulation 1"
    assert estimate.fits is None and estimate.allowance_bytes > 0
    assert len(estimate.notes) == 1 and "needs CUDA" in estimate.notes[0]
    assert sorted(path.name for path in folder.iterdir()) == ["best.pt", "run.sh", "train.py"]
    assert (folder / "best.pt").read_text() == "of an earlier job"


def test_a_model_that_stays_on_the_cpu_is_not_taken_to_need_nothing(estimate_cell):
    estimate = estimate_cell(
        """
        generator, critic = nn.Linear(1024, 1024), nn.Linear(1024, 1024)
        steps = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
        while True:
            for optimizer in (steps[0], steps[0], steps[0], steps[1]):
                critic(generator(torch.randn(2, 1024))).sum().backward()
                optimizer.step()
        """,
        device_memory="80GB",
    )
    assert estimate.parts["optimizer"] // MIB == 16  # of both
    assert estimate.fits and "never moves its model" in estimate.notes[0]


def llama_config(folder, **sizes):
    config = {"model_type": "llama", "torch_dtype": "bfloat16", "use_cache": False, **sizes}
    return write(folder / "llama/config.json", json.dumps(config)).parent


TRAINER = """
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained("llama", torch_dtype=torch.float32)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 512))]
    arguments = TrainingArguments(
        "out", bf16=True, save_steps=1, logging_steps=1, report_to="tensorboard"
    )
    Trainer(model, arguments, train_dataset=data).train()
"""
WEIGHTS = 2 * 32_000 * 4096 + 2 * (4 * 4096 * 4096 + 3 * 4096 * 11_008)  # with two layers


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


@needs(TRAINER_FSDP2)
def test_trainer_is_sharded_with_no_weights_to_load_and_leaves_no_checkpoint(folder):
    llama_config(folder, num_hidden_layers=2)
    write("train.py", TRAINER)
    options = {"strategy": "fsdp", "batch_size": 2, "grad_accum": 2, "device_memory": "80GB"}
    estimate = nblaunch.estimate("accelerate launch --num_processes 8 train.py", **options)
    assert estimate.parts["optimizer"] == pytest.approx(8 * WEIGHTS / 8, rel=0.001)
    assert estimate.settings() == "8 cuda ranks, fsdp, bf16, batch size 2, accumulation 2"
    tokens, embedding = 2 * 2 * 512, 32_000 * 4096
    assert estimate.flops_per_step == pytest.approx(6 * (WEIGHTS - embedding) * tokens, rel=0.03)
    assert (estimate.fits, estimate.notes) == (True, ())
    assert files_in(folder) == ["config.json", "train.py"]


@needs_deepspeed
def test_zero_is_by_formula_and_says_so(folder):
    llama_config(folder, num_hidden_layers=2)
    write("train.py", TRAINER)
    estimate = nblaunch.estimate("train.py", nproc=8, strategy="zero2", device_memory="80GB")
    assert estimate.parts["weights"] == pytest.approx(2 * WEIGHTS, rel=0.001)
    assert estimate.parts["optimizer"] == pytest.approx(12 * WEIGHTS / 8, rel=0.001)
    assert (estimate.by_formula, estimate.strategy) == (True, "zero2")
    assert "by formula" in repr(estimate)


def test_lora_has_state_only_for_its_adapters(estimate_cell, folder):
    pytest.importorskip("peft")
    llama_config(folder, num_hidden_layers=2)
    estimate = estimate_cell(
        """
        from accelerate import Accelerator
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        accelerator = Accelerator()
        model = AutoModelForCausalLM.from_pretrained("llama", torch_dtype="auto")
        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj"]))
        loader = torch.utils.data.DataLoader(torch.randint(100, (64, 2048)), 2, shuffle=True)
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for tokens in loader:
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            accelerator.save_state("state")
        """,
        nproc=2,
        device_memory="24GB",
    )
    assert estimate.parts["weights"] == pytest.approx(2 * WEIGHTS, rel=0.001)
    assert estimate.parts["optimizer"] == 2 * 4 * (2 * 2 * 8 * 4096)
    assert files_in(folder) == ["config.json"]


def test_batches_that_vary_count_as_the_largest_and_keep_their_values(estimate_cell):
    estimate = estimate_cell("""
        rows = [torch.ones(5000 if n == 70 else 10 + n, dtype=torch.long) for n in range(80)]
        pad = lambda batch: nn.utils.rnn.pad_sequence(batch, batch_first=True)
        model = nn.Embedding(2, 1024)
        optimizer = torch.optim.SGD(model.parameters())
        for tokens in torch.utils.data.DataLoader(rows, 2, collate_fn=pad):
            assert int(tokens.sum(1).max()) == 5000
            model(tokens)[tokens > 0].sum().backward()
            optimizer.step()
    """)
    assert estimate.parts["activations"] > 2 * 5000 * 1024 * 4
    assert "largest of all 40 on rank 0 (2 × 5000)" in estimate.notes[0]


def test_a_kernels_model_is_estimated_and_is_not_trained(kernel):
    kernel.run("""
        import copy, nblaunch, torch
        model = torch.nn.Linear(1024, 1024, bias=False)
        before = model.weight.sum().item()
        %precision 3
        def train():
            weights = copy.deepcopy(model.cuda().state_dict())
            optimizer, right = torch.optim.SGD(model.parameters(), lr=1), 0
            while True:
                out = model(torch.ones(1, 1024, device="cuda"))
                right += (out > 0).sum().item()
                out.sum().backward()
                optimizer.step()
    """)
    parts = kernel.value("nblaunch.estimate(train, device_memory='8GB').parts")
    sizes = {name: size // MIB for name, size in parts.items() if size >= MIB}
    assert sizes == {"weights": 4, "gradients": 4, "activations": 4, "other": 4}
    assert kernel.value("model.weight.sum().item() == before")
