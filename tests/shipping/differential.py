"""Runs generated cells in a kernel and on a rank: `python -m tests.shipping.differential 0 100`.

Both are forks of this process, so each has the libraries already, and a state of its own. It prints
a line of JSON for each seed.
"""

import ast
import json
import linecache
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from types import ModuleType

from nblaunch.shipping.packing import pack_cell
from nblaunch.shipping.results import load_result
from nblaunch.shipping.running import run_shipped
from tests.shipping.generated_cells import PRELUDE, generate


def run_here(source, names, filename):
    """Runs a cell as IPython does, and returns the value of its last line."""
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, filename, "exec"), names)
    return last and eval(compile(ast.Expression(last), filename, "eval"), names)


def new_main():
    sys.modules["__main__"] = ModuleType("__main__")
    return vars(sys.modules["__main__"])


def outcome(cells, names, computed, returned):
    scope = {name: names[name] for name in ("np", "pd", "plain", "Tagged", "LaunchError")}
    scope.update(returned, seen=[])
    returned.clear()  # so that `del` frees a frame
    run_here(cells.later, scope, "<later>")
    return [computed, scope["final"]]


def in_kernel(cells, folder):
    names = new_main()
    run_here(cells.earlier, names, "<earlier>")
    pack_cell(cells.launched, names, folder / "code")
    return outcome(cells, names, *run_here(cells.launched, names, "<launched>"))


def on_rank(folder):
    def keep(kind, error, trace):
        errors.append(f"{kind.__name__}: {error}")

    errors, sys.excepthook = [], keep
    new_main()
    return None if run_shipped(folder / "code", [], folder / "result") else errors[0]


def from_result(cells, folder):
    names = new_main()
    run_here(cells.earlier, names, "<earlier>")
    return outcome(cells, names, *load_result(folder / "result", names))


def in_fork(function, *args):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            value = function(*args)
        except Exception:
            value = traceback.format_exc()
        with open(writer, "w") as pipe:
            json.dump(value, pipe)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    return json.loads(text) if os.waitpid(pid, 0)[1] == 0 else "It has crashed."


def compare(seed):
    """`kernel` and `rank` are each a list of what was computed, or else an error's text."""
    cells = generate(seed)
    with tempfile.TemporaryDirectory() as name:
        kernel = in_fork(in_kernel, cells, Path(name))
        rank = in_fork(on_rank, Path(name)) or in_fork(from_result, cells, Path(name))
    return {"seed": seed, "kernel": kernel, "rank": rank}


if __name__ == "__main__":
    import gc

    import torch._dynamo  # an optimizer imports it

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    exec(PRELUDE, {"__name__": "imports"})
    gc.freeze()
    for seed in range(*map(int, sys.argv[1:])):
        print(json.dumps(compare(seed)), flush=True)
