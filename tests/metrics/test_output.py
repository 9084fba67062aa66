import math

import pytest
from hypothesis import given

from nblaunch.metrics.output import OutputReader
from nblaunch.metrics.patterns import MetricPattern
from tests.metrics.splits import calls, cuts, joined, seeded, split


def bar(count, of, title="", postfix="", unit="it/s"):
    title, postfix = title and f"{title}: ", postfix and f", {postfix}"
    return (
        f"\r{title}{100 * count // of:3}%|██▌   | {count}/{of} [00:01<00:02,  5.00{unit}{postfix}]"
    )


def gather(points):
    curves = {}
    for point in points:
        for name, value in point.values.items():
            curves.setdefault(name, {})[point.step] = value
    return curves


def read(*outputs, patterns=()):
    reader = OutputReader([MetricPattern(pattern) for pattern in patterns])
    return gather(p for text in outputs for p in reader.feed(text.encode()) + reader.finish())


def progress(text):
    reader = OutputReader()
    reader.feed(text.encode())
    reader.finish()
    return reader.axis.step, reader.axis.total


@pytest.mark.parametrize(
    ("line", "step", "values"),
    [
        ("iter 90: loss 2.5, time 35.1ms, mfu 12%", 90, {"loss": 2.5, "time": 35.1, "mfu": 12}),
        ("Step 5: Loss = 0.4, LR = 1e-3", 5, {"loss": 0.4, "lr": 0.001}),
        ("[rank3]:step 4,200 | grad norm 2 | tok/s 1,024", 4200, {"grad_norm": 2, "tok/s": 1024}),
        ("2031-01-02 10:00:00,123 INFO step=7 train/loss=1.5", 7, {"loss": 1.5}),
        ("\x1b[31mstep: 8 \x1b[32mloss:  7.25\x1b[0m", 8, {"loss": 7.25}),
        ('{"step": 3, "train": {"loss": 1}, "eval": {"loss": 2}}', 3, {"loss": 1, "eval_loss": 2}),
        ("step 4 {'loss': np.float32(0.25), 'acc': '0.5'}", 4, {"loss": 0.25, "acc": 0.5}),
        ("rank 1 step 7 loss tensor(0.5, device='cuda:1')", 7, {"loss": 0.5}),
        (" iteration  3/  9 | lm loss: 2.0E+00 | loss scale: 8 |", 3, {"loss": 2, "loss_scale": 8}),
        (" validation loss at iteration 50 | lm loss value: 3.5E+00 |", 50, {"eval_loss": 3.5}),
        ("iter: 19  loss_cls: 0.25  total_loss: 1.5", 19, {"loss_cls": 0.25, "loss": 1.5}),
        ("step 2 avg loss 0.7 loss 0.5", 2, {"avg_loss": 0.7, "loss": 0.5}),
        ("Loss at step 100: 0.25", 100, {"loss": 0.25}),
        ("Training loss after 100 steps: 0.5", 100, {"loss": 0.5}),
        ("[2,  2000] loss: 2.25", 2000, {"epoch": 2, "loss": 2.25}),
        ("Epoch: [3][ 20/500]\tLoss 1.5 (1.75)", 20, {"epoch": 3, "loss": 1.5}),
        ("Test: [9/9]  Loss 1.5 (1.75)", 1, {"eval_loss": 1.75}),
        ("step=12, skipped=0, lr=[0.01, 0.02]", 12, {"skipped": 0, "lr": 0.01}),
        ("step: 6  loss: -1.0000  tps: 900", 6, {"tps": 900}),
        ("step 6 loss -1.0000", 6, {"loss": -1}),
        ("Stats(step=3, loss=0.5)", 3, {"loss": 0.5}),
        ("step 3 expected_return=2 loading time: 1", 3, {"expected_return": 2, "loading_time": 1}),
        ("step 10 acc 0.5", 10, {"acc": 0.5}),
        ("step 9 loss inf (saved a checkpoint)", 9, {"loss": math.inf}),
        (bar(4, 9, "Train", "loss=0.5, v_num=3", "samples/s"), 4, {"loss": 0.5}),
        (bar(4, 9, "1|70|Loss: 0.5"), 70, {"epoch": 1, "loss": 0.5}),
        ("45it [00:04, 10.00it/s, loss=0.5]", 45, {"loss": 0.5}),
        (" 12/90 ━━━━━━━━ 1s 5ms/step - acc: 0.5 - loss: 0.25", 12, {"acc": 0.5, "loss": 0.25}),
        (f"Run ━━━╸━━ 3/8 0:00:01 • 0:00:02 2.0it/s train_loss:\n{'':40}0.5", 3, {"loss": 0.5}),
    ],
)  # fmt: skip
def test_a_line_gives_its_values_at_its_step(line, step, values):
    assert read(line) == {name: {step: value} for name, value in values.items()}


@pytest.mark.parametrize(
    "text",
    [
        "Resuming from step 500, loss 0.3",
        "Epoch 3: val_loss improved from 0.5 to 0.4",
        "  Total optimization steps = 1,500",
        "  train_loss               =     1.25",
        "ValueError: loss 3.0 is too large at step 5",
        'Traceback:\n  File "a.py", line 3, in f\n    x = {"step": 1, "loss": 0.5}',
        "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768",
        "epoch=0/micro_step=8/global_step=2, RunningAvgSamplesPerSec=41.5",
        "Config(epoch=3, lr=0.1, loss=0.0)",
        "{'lr': 0.1, 'epoch': 10, 'batch_size': 4}",
        '{\n  "aux_loss": 0.01,\n  "loss": 1.0\n}',
        "lr=0.1 steps=100",
        "+ python train.py --step 3 loss=0.5",
        "step 5 done in 3 seconds",
        "Epoch 1/10",
        bar(1, 2, "Loading checkpoint shards"),
        bar(1, 2, "weights.bin", unit="MB/s"),
        bar(1, 2, "Validation DataLoader 0"),
    ],
)
def test_what_is_not_a_metric_gives_no_point_and_no_progress(text):
    assert read(text) == {}
    assert progress(text) == (None, None)


def test_nan_is_a_value_but_not_in_a_name():
    curves = read("iteration 3/9 | loss NAN | number of nan iterations: 0 |")
    assert math.isnan(curves["loss"][3])
    assert curves["number_of_nan_iterations"] == {3: 0}


@pytest.mark.parametrize(
    ("form", "counts", "steps"),
    [
        ("Epoch {e} step {i}/4 loss 1", (2, 4), [2, 4, 6, 8]),
        ("Epoch: [{e}][{i}/4] loss 1", (0, 2), [0, 2, 4, 6]),
        ("step {i} loss 1", (0, 1, 2), [0, 1, 2, 3, 4, 5]),
        ("epoch {e} batch {i} loss 1", (0,), [0, 1]),
        ("epoch {e} loss 1", (0,), [1, 2]),
        ("loss 1", (0, 0), [1, 2, 3, 4]),
    ],
)
def test_steps_that_restart_or_are_missing_make_one_rising_axis(form, counts, steps):
    text = "\n".join(form.format(e=epoch, i=count) for epoch in (1, 2) for count in counts)
    assert list(read(text)["loss"]) == steps


def test_a_per_epoch_total_becomes_the_whole_runs_once_the_count_restarts():
    first = "Epoch [1/3], Step [4/4], Loss: 1\n"
    assert progress(first) == (4, 4)
    assert progress(first + "Epoch [2/3], Step [1/4], Loss: 1") == (5, 12)


def test_epochs_from_0_give_the_whole_runs_total():
    text = "".join(f"epoch {e}/3 step {n}/2 loss 1.5\n" for e in range(3) for n in (1, 2))
    assert progress(text) == (6, 6)


@pytest.mark.parametrize(
    "form",
    [
        "Train Epoch: {e} [{n}/96 (50%)]\tLoss: 0.25",
        "loss: 0.250000  [{n:>5}/   96]",
        "epoch {e} [{n}/96 samples] loss 0.25",
    ],
)
def test_a_count_of_samples_is_no_step(form):
    text = "\n".join(form.format(e=e, n=n) for e in (1, 2) for n in (0, 16, 32))
    assert (list(read(text)["loss"]), progress(text)) == ([1, 2, 3, 4, 5, 6], (6, None))


def test_two_formats_keep_their_own_counts():
    text = "".join(f"step={n + 1}, lr=[0.1]\nstep {n} loss 1\n" for n in range(3))
    assert {name: list(curve) for name, curve in read(text).items()} == {
        "lr": [1, 2, 3],
        "loss": [0, 1, 2],
    }


def test_an_evaluations_batches_do_not_move_the_axis():
    text = "step 50 loss 1\nTest: [1/2] loss 4 (4.0)\nTest: [2/2] loss 2 (3.0)\nstep 60 loss 1"
    assert read(text) == {"loss": {50: 1, 60: 1}, "eval_loss": {50: 3}}


def test_an_epochs_mean_does_not_replace_the_last_steps_loss():
    curves = read("step 9 loss 1\nEpoch 1 average loss 2")
    assert (curves["loss"], curves["loss_epoch"]) == ({9: 1}, {9: 2})


def test_a_line_with_no_step_takes_it_from_the_bar_drawn_after_it():
    text = bar(100, 100) + "\n" + bar(7, 50) + "\r   \r{'loss': '2'}\n" + bar(10, 50)
    text += "\nstep=10, lr=[0.1]\n" + bar(3, 3) + "\x1b[A\r  \r{'eval_loss': '3'}\n\n"
    text += bar(3, 3) + "\x1b[A" + bar(10, 50) + "\r{'loss': '1'}\n" + bar(20, 50)
    assert read(text) == {"loss": {10: 2, 20: 1}, "lr": {10: 0.1}, "eval_loss": {10: 3}}
    assert progress(text) == (20, 50)


def test_a_bars_last_redraw_counts_before_anything_follows_it():
    reader = OutputReader()
    points = reader.feed((bar(1, 9) + "\r{'loss': 2}\n" + bar(2, 9)).encode())
    assert gather(points) == {"loss": {2: 2}}


def test_a_bar_that_ended_before_the_training_gives_it_no_steps():
    assert read(bar(80, 80) + "\nloss 3\nloss 2") == {"loss": {1: 3, 2: 2}}


def test_an_evaluation_that_a_bar_repeats_counts_once():
    draws = [(0, 1, ""), (0, 2, ", val_loss=5"), (1, 0, ", val_loss=5"), (1, 1, ", val_loss=5")]
    curves = read("".join(bar(n, 2, f"Epoch {e}", f"loss={e}{more}") for e, n, more in draws))
    assert (curves["loss"], curves["eval_loss"]) == ({1: 0, 2: 0, 3: 1}, {2: 5})


def test_one_bar_for_all_epochs_may_change_its_title():
    draws = [(5, "Epoch 0"), (5, "Epoch 1"), (6, "Epoch 1"), (7, "Cooling down")]
    text = "".join(bar(count, 9, title, "loss=1") for count, title in draws)
    assert list(read(text)["loss"]) == [5, 6, 7]


def test_of_nested_bars_the_one_with_the_loss_counts():
    text = ""
    for epoch in range(2):
        text += bar(epoch, 2, "epochs")
        text += "".join(f"\n{bar(n, 3, 'batches', 'loss=1')}\x1b[A" for n in (1, 2, 3))
    assert list(read(text)["loss"]) == [1, 2, 3, 4, 5, 6]


def test_a_print_in_the_middle_of_a_bar_is_read():
    assert read(bar(1, 9) + "step 2 loss 0.5\n" + bar(2, 9)) == {"loss": {2: 0.5}}


def test_a_restart_goes_back_to_its_checkpoint():
    assert read("step 1 loss 3\nstep 2 loss 9", "step 2 loss 2") == {"loss": {1: 3, 2: 2}}
    first = "epoch 0 step 2/2 loss 3\nepoch 1 step 1/2 loss 9\nepoch 1 step 2/2 loss 9"
    assert read(first, "epoch 1 step 1/2 loss 2")["loss"] == {2: 3, 3: 2, 4: 9}


def test_a_users_pattern_adds_its_groups():
    patterns = [r"@(?P<step>\d+) -> (?P<score>\S+)", r"<(?P<bleu>\S+)>"]
    text = "@10 -> 0.5\n@20 -> n/a\nstep 30 loss 2 <7.5>"
    assert read(text, patterns=patterns) == {"score": {10: 0.5}, "loss": {30: 2}, "bleu": {30: 7.5}}


def test_a_huge_line_hides_nothing_after_it():
    assert read("loss " * 4_000_000 + "\nstep 1 loss 2") == {"loss": {1: 2}}


OUTPUT = joined(
    *("\n", "\r", " ", "\x1b[A", "\x1b[31m", "]", "é", "loss=", "0.5", "nan", "1e999", "12", "/"),
    *("step 3 loss 2\n", "epoch 2 ", "val ", "{'loss': '1'}\n", '  File "a", line 1\n', " " * 30),
    *(bar(1, 4), bar(4, 4), bar(2, 4, "", "loss=3"), bar(0, 7, "Epoch 1", "val_loss=3")),
    "Epoch 0/2 ━━━━━━ 3/8 0:00:01 • 0:00:02 2.0it/s loss: 1",
)


@seeded
@given(OUTPUT, cuts)
def test_any_split_gives_the_same_points(data, sizes):
    def outcome(chunks):
        reader = OutputReader([MetricPattern(r"é(?P<own>\S+)")] * (sizes[0] % 2))
        points = [point for chunk in chunks for point in reader.feed(chunk)] + reader.finish()
        return repr((points, reader.axis.step, reader.axis.total))

    assert outcome(split(data, sizes)) == outcome([data])


@pytest.mark.parametrize("unit", ["loss 1 ", "step 1 loss 2\n", "1/2 [", "━", "loss(", bar(1, 2)])
def test_work_grows_linearly(unit):
    assert calls(read, unit * 4000) < 5 * calls(read, unit * 1000)


def test_ordinary_lines_cost_no_work_each():
    assert calls(read, "just some text 123\n" * 100_000) < 1000
