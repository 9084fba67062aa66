"""Which uses of a fake tensor's value decide a shape or a branch. `# !` marks such a line."""

import textwrap

import pytest

from nblaunch.estimation.value_uses import Source

FLOAT, INTEGER, TRUTH = (False, False), (True, False), (True, True)

# The value is read on the first line.
CASES = [
    (FLOAT, "total += loss.item()\nprint(f'{total / len(loader):.3f}')"),
    (FLOAT, "losses.append(float(loss))\nif len(losses) > 9:\n    evaluate(model)"),
    (FLOAT, "meter(loss.item(), n)"),
    (FLOAT, "print(f'{loss:.3f}')"),
    (FLOAT, "if not math.isfinite(loss.item()):\n    recover(model)"),
    (FLOAT, "if loss.item() < best:\n    best = loss.item()\n    torch.save(net.state_dict(), f)"),
    (FLOAT, "last = loss.item()\nwhile last > 0.01:\n    optimizer.step()"),
    (FLOAT, "value = loss.item()\nif value is not None:\n    evaluate(model)"),
    (INTEGER, "correct += (out.argmax(1) == y).sum().item()\nwriter.add_scalar('n', correct)"),
    (INTEGER, "right = int((out.argmax(1) == y).sum())\nreport(right / n)"),
    (INTEGER, "guess = out.argmax(1).numpy()\nscore = f1_score(y, guess)"),
    (INTEGER, "print(names[out.argmax().item()])"),
    (TRUTH, "assert (p >= 0).all()"),
    (TRUTH, "best = min(best, loss)"),
    (TRUTH, "if norm > 1:\n    logger.warning('large')"),
    (INTEGER, "x = x[: lengths.max().item()]  # !"),
    (INTEGER, "x = x[:count]  # !"),
    (INTEGER, "for _ in range(count):  # !\n    x = layer(x)"),
    (INTEGER, "x = torch.zeros(count).sum()  # !"),
    (INTEGER, "n = int(scores.sum())\nwidth = 2 * n + 1\nx = torch.zeros(width)  # !"),
    (INTEGER, "self.k = k.item()\ndef forward(self, x):\n    return x.topk(self.k)  # !"),
    (INTEGER, "for i in chosen.tolist():\n    x = experts[i](x)  # !"),
    (FLOAT, "x = torch.zeros(int(h.mean().item() * 100))  # !"),
    (FLOAT, "v = float(loss)\nn = round(v)\nx = x.repeat(n, 1)  # !"),
    (FLOAT, "if loss.item() > 0.5:  # !\n    loss = loss + model(x).sum()"),
    (FLOAT, "v = loss.item()\nif v > 0.5:  # !\n    print(evaluate(model))"),
    (FLOAT, "y = big(x) if gate.item() > 0 else x  # !"),
    (FLOAT, "if loss.item() > 2:\n    n = 100\nelse:\n    n = 10\nx = torch.zeros(n)  # !"),
    (FLOAT, "if loss.item() < 0.01:\n    break  # !"),
    (FLOAT, "p = scores.numpy()\nx = x[p > 0.5]  # !"),
    (TRUTH, "if h.sum() > 0:  # !\n    h = layer(h)"),
    (TRUTH, "while h.norm() > 1:  # !\n    h = layer(h)"),
    (TRUTH, "if not valid.all():\n    raise ValueError(describe(valid))  # !"),
]


@pytest.mark.parametrize(("kind", "text"), CASES, ids=[text for _, text in CASES])
def test_the_lines_that_a_value_decides_are_found(kind, text):
    marked = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# !")}
    assert Source(text).uses_of_read(1, *kind).deciding_lines == marked


def test_a_value_is_followed_to_the_caller():
    source = Source(
        textwrap.dedent("""\
            def longest(mask):
                return mask.sum(1).max().item()
            print(longest(mask))
            x = x[:, : longest(mask)]
        """)
    )
    uses = source.uses_of_read(2, is_whole=True)
    assert (uses.deciding_lines, uses.is_returned, uses.returns_whole) == (set(), True, True)
    assert source.uses_of_result(3, "longest", is_whole=True).deciding_lines == set()
    assert source.uses_of_result(4, "longest", is_whole=True).deciding_lines == {4}


@pytest.mark.parametrize(
    ("text", "answer"),
    [("if bad: fail()", False), ("if not good: fail()", True), ("assert good", True)],
)
def test_a_check_is_given_the_answer_that_passes_it(text, answer):
    assert Source(text).usual_truth(1) is answer
