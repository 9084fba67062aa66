"""Names that stand in released files or in strings, where a rename would break nothing else."""

import inspect
import json
from importlib import import_module
from importlib.util import find_spec

import pytest

from nblaunch.shipping import running

CALLED_BY_PICKLES = {
    "arrays._array": "span shape dtype offset strides writeable",
    "arrays._device": "name",
    "arrays._fill_objects": "array state",
    "arrays._fill_subclass": "array state",
    "arrays._objects": "owner shape offset strides",
    "arrays._retyped": "storage dtype",
    "arrays._storage": "span device",
    "autograd._attach_graphs": "graphs",
    "autograd._fill": "tensor state",
    "autograd._leaf": "make arguments",
    "definitions.display": "objects _options",
    "definitions.fill_class": "made state",
    "definitions.fill_function": "function state",
    "definitions.make_cell": "contents",
    "definitions.make_class": "qualname token make arguments",
    "definitions.make_code": "data python source_file",
    "definitions.make_function": "code home cells",
    "frames._references": "count",
    "frames._share": "referent state",
    "global_hooks._install": "tables is_full_backward",
    "optimizers._class_step": "kind",
    "optimizers._fill": "optimizer state",
    "optimizers._scheduled_step": "optimizer step",
    "standins._cache": "function parameters",
    "standins._compile": "context function",
}


@pytest.mark.parametrize(("path", "parameters"), CALLED_BY_PICKLES.items())
def test_a_function_that_released_pickles_call_stays_as_it_is(path, parameters):
    module, name = path.split(".")
    function = getattr(import_module(f"nblaunch.shipping.{module}"), name)
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_the_keys_of_the_manifest_stay(notebook):
    manifest = json.loads((notebook.pack("1") / "contents.json").read_text())
    assert set(manifest) >= {
        *("function", "future_flags", "pickles", "path_before", "path_after", "packages"),
        *("submodules", "sources", "classes", "left_out", "assigns", "rebinds", "reads_later"),
    }


@pytest.mark.parametrize("prefix", running._HIDDEN + running._EVENT_LOOP)
def test_a_module_that_tracebacks_leave_out_exists(prefix):
    assert find_spec(prefix.removesuffix("."))
