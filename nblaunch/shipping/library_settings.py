"""Gives a rank what earlier cells have set in libraries, such as torch's default dtype.

Seeds are not among them: ranks that all had the kernel's would all draw the same numbers.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from nblaunch.compat import pandas
from nblaunch.compat.stdlib import after_import
from nblaunch.shipping.arrays import own_device
from nblaunch.shipping.definitions import LoadContext

Changes = dict[str, dict[str, Any]]  # by library and by setting, as JSON values

_SMALLEST_RANDOM_SEED = 1 << 32  # torch's own seeds have 64 bits, and people choose small ones

_received: Changes = {}  # a group's cell changes only what the kernel has changed since the last


class _LibrarySetting(NamedTuple):
    name: str
    default: Any
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _torch_settings(torch: Any) -> Iterator[_LibrarySetting]:
    def attribute(path: str, default: Any) -> _LibrarySetting:
        owner, _, name = path.rpartition(".")
        get = partial(attrgetter(path), torch)
        return _LibrarySetting(path, default, get, partial(setattr, attrgetter(owner)(torch), name))

    yield _LibrarySetting(
        "default_dtype",
        "float32",
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    )
    yield _LibrarySetting(
        "default_device",
        "cpu",
        lambda: str(torch.get_default_device()),
        lambda name: torch.set_default_device(_own_device(name)),
    )
    yield _LibrarySetting("grad_enabled", True, torch.is_grad_enabled, torch.set_grad_enabled)
    yield _LibrarySetting(
        "detect_anomaly", False, torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly
    )
    yield _LibrarySetting(
        "deterministic_debug_mode",
        0,
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
    )
    yield attribute("backends.cudnn.enabled", True)
    yield attribute("backends.cudnn.benchmark", False)
    yield attribute("backends.cudnn.deterministic", False)
    # These say the same in several ways, and each comes before those that follow from it.
    yield attribute("backends.cudnn.allow_tf32", True)
    yield attribute("backends.cuda.matmul.allow_tf32", False)
    yield _LibrarySetting(
        "float32_matmul_precision",
        "highest",
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    )
    yield attribute("backends.fp32_precision", "none")
    yield attribute("backends.cuda.matmul.fp32_precision", "none")


def _own_device(name: str) -> str | None:
    if name.startswith("cuda"):
        name = own_device(name, LoadContext(namespace={}, to_gpu=True))
    return None if name == "cpu" else name  # with None, torch no longer intercepts each call


def _numpy_settings(numpy: Any) -> Iterator[_LibrarySetting]:
    default = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
    yield _LibrarySetting("seterr", default, numpy.geterr, lambda how: numpy.seterr(**how))


def _pandas_settings(module: Any) -> Iterator[_LibrarySetting]:
    for name, (get, default) in pandas.options(("mode", "future", "compute")).items():
        yield _LibrarySetting(name, default, get, partial(module.set_option, name))


def _sklearn_settings(sklearn: Any) -> Iterator[_LibrarySetting]:
    def option(name: str, default: Any) -> _LibrarySetting:
        return _LibrarySetting(
            name,
            default,
            lambda: sklearn.get_config()[name],
            lambda value: sklearn.set_config(**{name: value}),
        )

    yield option("transform_output", "default")
    yield option("enable_metadata_routing", False)


_LIBRARIES: dict[str, Callable[[Any], Iterator[_LibrarySetting]]] = {
    "torch": _torch_settings,
    "numpy": _numpy_settings,
    "pandas": _pandas_settings,
    "sklearn": _sklearn_settings,
}


def _values(library: str) -> Iterator[tuple[_LibrarySetting, Any]]:
    """Leaves out what this version lacks, and a TF32 flag that torch refuses to read.

    It does that once the same has been set in one of the other ways, which is then sent.
    """
    for setting in _LIBRARIES[library](sys.modules[library]):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            yield setting, setting.get()


def changed_settings() -> Changes:
    """Returns the settings of this process that are not at their defaults."""
    changes = {
        library: {s.name: value for s, value in _values(library) if value != s.default}
        for library in _LIBRARIES
        if sys.modules.get(library)
    }
    return {library: changed for library, changed in changes.items() if changed}


def adopt_settings(changes: Changes) -> None:
    """Applies each library's settings as soon as it is imported."""
    for library in _LIBRARIES:
        old, new = _received.get(library, {}), changes.get(library, {})
        if old != new:
            after_import(library, partial(_apply, library, old, new))
        _received[library] = new


def _apply(library: str, old: Mapping[str, Any], new: Mapping[str, Any], _: object) -> None:
    for setting, current in _values(library):
        value = new.get(setting.name, setting.default)
        if value not in (current, old.get(setting.name, setting.default)):
            setting.set(value)


def manual_seed() -> int | None:
    """Returns the number that `torch.manual_seed` was given in this process, if it was called."""
    seed = sys.modules["torch"].initial_seed() if sys.modules.get("torch") else None
    return seed if seed is not None and seed < _SMALLEST_RANDOM_SEED else None


def has_drawn_unseeded() -> bool:
    """Whether this process has drawn from torch's generator for the CPU without seeding it."""
    if not (torch := sys.modules.get("torch")) or manual_seed() is not None:
        return False
    unused = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.equal(unused.get_state(), torch.get_rng_state())
