"""Lets CPU tensors pass for those of a GPU, so that a program takes the paths that it would there.

Only Python code sees "cuda". Each call that names it is passed on with "cpu", and the ledger
records the result as being on the device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nblaunch.compat import fake_cuda
from nblaunch.compat.dispatch import plain_tensors
from nblaunch.estimation.operators import Operators
from nblaunch.estimation.storages import is_dense, recorded

_DEVICE = torch.device
_CPU, _GPU = _DEVICE("cpu"), _DEVICE("cuda", 0)
_real_device = torch.Tensor.device.__get__

_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_NEW = ("empty", "empty_strided", "zeros", "ones", "full", "tensor")
_CONVERTS = ("as_tensor", "asarray")  # these may return their argument


def use_fake_gpu(operators: Operators) -> None:
    _report_devices()
    _convert_arguments("device", lambda *args, **keywords: (_numbered(args), keywords))
    _convert_arguments("Generator", lambda *args, **keywords: ((), {}))
    for name in fake_cuda.factory_names():
        _place_results(torch, name, operators, lambda *_: fake_cuda.default_device() or _CPU)
    for name in _LIKE:
        _place_results(torch, f"{name}_like", operators, _device_of_first)
    for name in _NEW:
        _place_results(torch.Tensor, f"new_{name}", operators, _device_of_first)
    _replace_moves(operators)


def _device_of(tensor: Any) -> Any:
    """Each of a rank's GPUs counts as its first."""
    plain = next(plain_tensors(tensor), tensor)
    if not is_dense(plain):
        return _real_device(tensor)
    try:
        allocation = recorded(plain.untyped_storage())
    except NotImplementedError:  # it is inside `vmap` or `grad`
        return _GPU
    return _GPU if allocation and allocation.on_gpu else _CPU


def _device_of_first(args: tuple[Any, ...]) -> Any:
    return args[0].device if args else _CPU


def _report_devices() -> None:
    torch.Tensor.device = property(_device_of)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    torch.Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    torch.Tensor.get_device = lambda tensor: 0 if tensor.is_cuda else -1
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor


def _as_device(device: Any) -> Any:
    """A bare number names a GPU, but a build of torch without CUDA refuses it."""
    return _DEVICE("cuda", device) if type(device) is int else device


def _numbered(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*map(_as_device, args[:1]), *args[1:])


def _convert_arguments(name: str, convert: Callable[..., tuple[Any, dict[str, Any]]]) -> None:
    """For a class of torch that cannot be changed. Its instances stay what they are."""
    original = getattr(torch, name)

    class Converting(type):
        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            args, keywords = convert(*args, **keywords)
            return original(*args, **keywords)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __eq__(cls, other: Any) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(original, attribute)

    setattr(torch, name, Converting(name, (), {"__module__": "torch"}))


def _place_results(
    owner: Any, name: str, operators: Operators, default: Callable[[tuple[Any, ...]], Any]
) -> None:
    make = getattr(owner, name)

    @functools.wraps(make)
    def placed(*args: Any, device: Any = None, pin_memory: bool = False, **keywords: Any) -> Any:
        if name in _CONVERTS and args and isinstance(args[0], torch.Tensor):
            return make(*args, **keywords).to(args[0].device if device is None else device)
        device = _DEVICE(_as_device(default(args) if device is None else device))
        if device.type != "cuda":
            with operators.placing(on_gpu=False):
                return make(*args, device=device, **keywords)
        with operators.placing(on_gpu=True):
            result = make(*args, device=_CPU, **keywords)
        return result if result.is_cuda else _moved(result)

    setattr(owner, name, placed)


def _moved(tensor: Any) -> Any:
    """For a tensor that was made from a list or an array, with no operator."""
    return tensor.detach().cuda().requires_grad_(tensor.requires_grad)


def _replace_moves(operators: Operators) -> None:
    parse, convert = fake_cuda.wrap_to_parser(_as_device), torch.Tensor.to

    def to(tensor: Any, *args: Any, copy: bool = False, **keywords: Any) -> Any:
        other = keywords.pop("other", None) if not args else args[0]
        if isinstance(other, torch.Tensor):
            args = other.device, other.dtype
        device, dtype, _, memory_format = parse(*args, **keywords)
        source = tensor.device
        device = device or source
        options = {"memory_format": memory_format} if memory_format else {}
        is_gpu, copy = device.type == "cuda", copy or device.type != source.type
        with operators.placing(on_gpu=is_gpu):
            return convert(tensor, _CPU if is_gpu else device, dtype, copy=copy, **options)

    def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **keywords: Any) -> Any:
        return tensor.to(_GPU, **keywords)

    torch.Tensor.to, torch.Tensor.cuda = to, cuda
    torch.Tensor.cpu = lambda tensor, **keywords: tensor.to(_CPU, **keywords)
    torch.Tensor.type_as = lambda tensor, other: tensor.to(other)
