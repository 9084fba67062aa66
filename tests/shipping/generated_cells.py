"""Generates notebooks from a seed: an earlier cell, a cell to launch, and one that uses its result.

A statement is a template. `{tensor}` is any variable of that kind, `{tensor2}` another choice of
one, `{new_tensor}` a new variable, and `{n}` a small number.
"""

import random
import string
from textwrap import indent
from typing import NamedTuple

PRELUDE = """
import functools, sys, threading, numpy as np, pandas as pd, torch
from torch import nn
from torch.nn.utils import prune
from nblaunch.errors import LaunchError

seen = []
x = torch.linspace(-1, 1, 8).reshape(2, 4)

class Tagged(np.ndarray):
    def __array_finalize__(self, source): self.tag = getattr(source, "tag", None)

class Labelled(torch.Tensor): pass

class Scaled(nn.Parameter):
    def scale(self): return 2

class Clipped(torch.optim.SGD):
    def __init__(self, parameters, limit):
        super().__init__(parameters, lr=0.1)
        self.limit = limit
    def step(self, closure=None):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], self.limit)
        return super().step(closure)

def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

def loss_of(model):
    return model(x.to(model[2].bias.dtype)).square().mean()

def patch_step(optimizer, n):
    step = optimizer.step
    def logged(*args):
        seen.append(n)
        return step(*args)
    optimizer.step = logged

def counter(start):
    def count():
        nonlocal start
        start += 1
        return start
    return count

def plain(value):
    if isinstance(value, torch.Tensor):
        grad = value.grad if value.is_leaf or value.retains_grad else None
        facts = type(value).__name__, str(value.dtype), value.requires_grad, value.is_leaf
        return *facts, value.stride(), value.tolist(), plain(grad), getattr(value, "tag", None)
    if isinstance(value, np.ndarray):
        facts = type(value).__name__, str(value.dtype), value.flags.writeable, value.flags.forc
        return *facts, value.tolist(), getattr(value, "tag", None)
    if isinstance(value, pd.DataFrame):
        return [(name, plain(column)) for name, column in value.items()], value.attrs
    if isinstance(value, pd.Series | pd.Index):
        return str(value.dtype), value.name, value.tolist(), list(getattr(value, "index", ()))
    if isinstance(value, nn.Module):
        return value.training, plain([*value.parameters(), *value.buffers()])
    if isinstance(value, torch.optim.Optimizer):
        return plain(value.state_dict()), getattr(value, "tag", None)
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__
"""

ARRAYS = """
{new_array} = np.arange(16.0).reshape(4, 4) + {n}
{new_array} = np.array([[f"{{i}}{{j}}" for i in range(4)] for j in range(4)], object)
{new_array} = {array}[::-1]
{new_array} = {array}.T
{new_array} = {array}[1:]
{new_array} = {array}[..., ::2]
{new_array} = {array}.reshape(-1)
{new_array} = {array}.copy()
{new_array} = np.broadcast_to({array}[0], (2, *{array}.shape[1:]))
{new_array} = {array}.view(Tagged); {new_array}.tag = {n}
{new_array} = np.ma.masked_array({array}, np.zeros({array}.shape, bool))
{array}[0] = {n}
{array}[-1] = np.ma.masked if np.ma.isMA({array}) else {n}
{array}.ravel()[1] = {n}
{array} *= 2
{array}.flags.writeable = False
"""
FRAMES = """
{new_frame} = pd.DataFrame(dict(a=[1.0, 2, 3, {n}], b=[4, 5, 6, 7], c=list("wxyz")))
{new_frame} = pd.DataFrame(dict(a=pd.array([1, 2, None, {n}]), b=pd.Categorical([0, 1, 2, 3])))
{new_frame} = pd.DataFrame(dict(a=np.ones(4), c=pd.date_range("2020-01-01", periods=4)))
{new_frame} = pd.DataFrame({array}, columns=list("abcd"), copy=False)
{new_frame} = {frame}.reset_index(drop=True)
{new_frame} = {frame}.copy(deep=False)
{new_frame} = {frame}.copy()
{new_frame} = {frame}.iloc[1:]
{new_frame} = {frame}.T.T
{new_frame} = {frame}.rename(columns=dict(b="e"))
{new_frame} = {frame}.assign(f={series})
{new_frame} = {frame}.set_index("a", drop=False)
{new_frame} = {series}.to_frame("a")
{new_frame} = pd.concat([{frame}, {frame2}.add_prefix("_")], axis=1)
{new_series} = {frame}["a"]
{new_series} = {frame}.iloc[:, -1]
{new_series} = {frame}.iloc[0]
{new_series} = {series}[:]
{new_series} = pd.Series({index})
{new_index} = pd.Index({series})
{new_index} = {frame}.index
{new_array} = {frame}.to_numpy()
{new_array} = {series}.to_numpy()
{frame}.loc[{frame}.index[-1], "a"] = {n}
{frame}.iloc[0] = {frame}.iloc[-1]
{frame}.iloc[1, -1] = {frame}.iloc[-1, -1]
{frame}.replace(2, {n}, inplace=True)
{frame}["a"] *= 2
{frame}.attrs["tag"] = {n}
{series}.iloc[0] = {series}.iloc[-1]
{series}.iloc[:] = {series}.iloc[1]
del {frame}
del {index}
"""
TENSORS = """
{new_tensor} = torch.arange(16.0).reshape(4, 4) / {n}
{new_tensor} = torch.from_numpy({array}) if {array}.flags.writeable else torch.ones(4, 4)
{new_tensor} = {tensor}.t()
{new_tensor} = {tensor}[1:]
{new_tensor} = {leaf}.detach()
{new_array} = {tensor}.numpy()
{tensor}[0] = {n}
{tensor}.mul_(2)
{tensor}.tag = {n}
{new_leaf} = torch.full((4,), {n}.0, requires_grad=True)
{new_leaf} = torch.ones(4).as_subclass(Labelled).requires_grad_()
{new_leaf} = Scaled(torch.ones(4))
{new_leaf} = {module}[0].bias
{new_leaf} = {module}[2].weight
{leaf}.tag = {n}
{leaf}.square().sum().backward()
{leaf}.grad = None
{new_tensor} = {leaf}.grad[:]
{new_handle} = {leaf}.register_hook(lambda grad: grad * {n})
{new_handle} = {leaf}.register_hook(lambda grad: grad + {tensor}.sum().item())
{new_handle} = {leaf}.register_post_accumulate_grad_hook(lambda p: seen.append(plain(p.grad)))
{handle}.remove()
"""
GRAPHS = """
{new_computed} = {leaf} + {n}
{new_computed} = torch.ones(4, requires_grad=True) + {n}
{new_computed} = {computed} + 1
{computed} += 1
{computed}.retain_grad()
{new_handle} = {computed}.register_hook(lambda grad: seen.append(grad.tolist()))
{computed}.sum().backward(retain_graph=True)
seen.append(plain(torch.autograd.grad(({computed} + {leaf}).sum(), {leaf}, retain_graph=True)))
"""
TRAINING = """
{new_module} = network({n})
{module}[2].weight = {module2}[2].weight
{module}.train({n} % 2 == 0)
{module}.double()
prune.l1_unstructured({module}[0], "weight", 0.5)
nn.utils.parametrizations.weight_norm({module}[0])
{new_handle} = {module}.register_forward_hook(lambda module, inputs, output: output * {n})
{new_handle} = {module}.register_forward_pre_hook(lambda module, inputs: inputs[0] + {n})
{new_handle} = {module}[2].register_full_backward_hook(lambda *_: seen.append({n}))
loss_of({module}).backward()
{new_optimizer} = torch.optim.SGD({module}.parameters(), lr=0.01, momentum=0.9)
{new_optimizer} = torch.optim.AdamW({module}.parameters(), lr=0.01)
{new_optimizer} = torch.optim.Adam([{leaf}], lr=0.01)
{new_optimizer} = torch.optim.LBFGS({module}.parameters(), lr=0.01, max_iter=1)
{new_optimizer} = Clipped({module}.parameters(), 0.0{n})
{optimizer}.step(lambda: 1.0)
loss_of({module}).backward(); {optimizer}.step(lambda: 1.0); {optimizer}.zero_grad()
{optimizer}.tag = {n}
patch_step({optimizer}, {n})
{new_handle} = {optimizer}.register_step_pre_hook(lambda *_: seen.append(-{n}))
{new_handle} = {optimizer}.register_step_post_hook(lambda *_: {leaf}.data.mul_(0.5))
{new_handle} = {optimizer}.register_state_dict_post_hook(lambda _, state: dict(state, n={n}))
{new_handle} = {leaf}.register_post_accumulate_grad_hook(lambda _: {optimizer}.zero_grad())
{new_scheduler} = torch.optim.lr_scheduler.StepLR({optimizer}, 1, 0.{n})
{new_scheduler} = torch.optim.lr_scheduler.LambdaLR({optimizer}, lambda step: 1 / (step + {n}))
{scheduler}.step()
"""
PROCESS = """
{new_handle} = nn.modules.module.register_module_forward_hook(lambda m, i, out: out + {n})
{new_handle} = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(lambda *_: seen.append({n}))
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True, warn_only={n} > 4)
torch.set_float32_matmul_precision("high")
seen.append((torch.get_deterministic_debug_mode(), torch.get_float32_matmul_precision()))
np.seterr(divide="raise")
seen.append(float(np.float64({n}) / 0))
"""  # noqa: E501
NAMES = """
{new_number} = {n}
{new_number} = {number} + 1
del {number}
{new_lock} = threading.Lock()
{new_function} = counter({n})
{new_function} = functools.partial(lambda a, b={number}: a + b, {n})
{new_function} = lambda: {number} * 2
{new_function} = lambda: globals().get("{number}", -1)
{new_function} = lambda: eval("{number}"[::-1][::-1] + " + 1")
seen.append({function}())
seen.append(globals().get("{number}", -1))
seen.append(vars().get("{number}"))
seen.append(locals()["{number}"])
seen.append(("{number}" in dir(), "{lock}" in globals(), "{function}" not in vars().keys()))
seen.append(eval("{number} + {number2}"))
seen.append(globals().get("number" + str({n})))
seen.append(getattr(sys.modules[__name__], "{number}", None))
seen.append("{{{number}}}".format(**globals()))
seen.append(sorted(k for k in dir() if k.startswith(("number", "lock"))))
seen.append(sum(v for v in list(globals().values()) if isinstance(v, int)))
seen.append(pd.DataFrame(dict(a=[1, 9])).eval("a * @{number}").tolist())
try: {number}\\nexcept NameError: {number} = -{n}
"""
TOPICS = (
    (ARRAYS,),
    (ARRAYS, FRAMES),
    (FRAMES,),
    (ARRAYS, TENSORS),
    (TENSORS, GRAPHS),
    (TENSORS, TRAINING),
    (TENSORS, TRAINING, PROCESS),
    (NAMES,),
)
_SHOWN = ("array", "frame", "series", "index", "tensor", "leaf", "computed", "module", "optimizer")
_RETURNED = ("array", "frame", "series", "index")

# An error is part of what a cell computes. Only a refusal ends it.
_GUARDED = """try:
{}
except LaunchError: raise
except Exception as error: seen.append(type(error).__name__)
"""


class Cells(NamedTuple):
    earlier: str
    launched: str  # its last line gives what it has computed, and a dict of variables
    later: str  # changes those variables, and sets `final`


def generate(seed):
    choices, variables = random.Random(seed), []
    topics = TOPICS[seed % len(TOPICS)]
    templates = [line for topic in topics for line in topic.strip().splitlines()]

    def statements(count, templates, variables):
        filled = (_fill(choices.choice(templates), variables, choices) for _ in range(20 * count))
        chosen = (text for _, text in zip(range(count), filter(None, filled), strict=False))
        return "".join(_GUARDED.format(indent(text, "    ")) for text in chosen)

    def show(names):
        return "".join(_GUARDED.format(f"    seen.append(plain({name}))") for _, name in names)

    earlier = PRELUDE + statements(choices.randint(8, 30), templates, variables)
    if FRAMES in topics and seed % 3 == 0:
        earlier = "import pandas; pandas.set_option('mode.copy_on_write', True)\n" + earlier
    launched = statements(choices.randint(3, 12), templates, variables)
    # What a cell leaves unread stays in the kernel, and may share memory with what is sent.
    shown = [v for v in variables if v[0] in _SHOWN and choices.random() < 0.8]
    returned = [variable for variable in shown if variable[0] in _RETURNED]
    launched += show(shown) + "returned = {}\n"
    launched += "".join(_GUARDED.format(f"    returned['{n}'] = {n}") for _, n in returned)
    uses = (ARRAYS + FRAMES[1:] * (FRAMES in topics)).strip().splitlines()
    later = statements(6, uses, returned) + show(returned) if returned else ""
    return Cells(earlier, f"{launched}repr(seen), returned", f"{later}final = repr(seen)")


def _fill(template, variables, choices):
    """Returns None if the template needs a kind of variable that there is none of yet."""
    values, new = {"n": choices.randint(1, 9)}, []
    for field in dict.fromkeys(f for _, f, _, _ in string.Formatter().parse(template) if f):
        kind = field.removeprefix("new_").removesuffix("2")
        if field.startswith("new_"):
            values[field] = f"{kind}{len(variables)}"
            new.append((kind, values[field]))
        elif field != "n":
            if not (names := [name for each, name in variables if each == kind]):
                return None
            values[field] = choices.choice(names)
    variables += new
    return template.format(**values).replace("\\n", "\n")
