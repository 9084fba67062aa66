"""Makes the operators whose memory differs much between a CPU and a GPU take that of a GPU."""

import functools
from typing import Any

import torch

from nblaunch.estimation.protocol import note

# CUDA's autocast runs these in float32, and the CPU's leaves them in the type of their input.
_IN_FLOAT32 = (
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "softplus", "logsumexp"),
    *("exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "erfinv"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "sum", "sum.dim_IntList", "cumsum", "cumprod"),
    *("linalg_vector_norm", "cosine_similarity"),
)
_RECURRENT = (
    "Recurrent layers count as a loop over time steps. cuDNN's kernels need another amount."
)

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def use_gpu_kernels() -> None:
    _use_cpu_autocast()
    for name in _IN_FLOAT32:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        _library.impl(operator, functools.partial(_in_float32, operator), "AutocastCPU")
    _library.impl("dropout", _dropout, "AutogradCPU")
    _library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
    torch.histc = functools.partial(_histogram, torch.histc)
    torch.backends.mkldnn.enabled = False
    torch.nn.RNNBase.flatten_parameters = lambda module: note(_RECURRENT)


def _use_cpu_autocast() -> None:
    """The CPU's autocast takes the place of CUDA's, whose default type is float16."""
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, functools.partial(_on_cpu, getattr(torch, name)))
    initialize = torch.autocast.__init__

    @functools.wraps(initialize)
    def autocast(
        context: Any, device_type: str, dtype: Any = None, *args: Any, **keywords: Any
    ) -> None:
        if device_type == "cuda":
            current = torch.get_autocast_dtype() if torch.is_autocast_enabled() else torch.float16
            device_type, dtype = "cpu", dtype or current
        initialize(context, device_type, dtype, *args, **keywords)

    torch.autocast.__init__ = autocast


def _on_cpu(function: Any, device_type: str = "cuda") -> Any:
    return function("cpu" if device_type == "cuda" else device_type)


def _in_float32(operator: Any, *args: Any, **keywords: Any) -> Any:
    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.float() if is_narrow and value.itemsize < 4 else value

    torch.set_autocast_enabled("cpu", False)
    try:
        return operator(*map(widened, args), **keywords)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _dropout(tensor: Any, share: float, train: bool) -> Any:
    """A GPU keeps one byte for each element, where a CPU keeps a number."""
    return torch.native_dropout(tensor, share, train)[0] if train and share else tensor


def _histogram(histc: Any, input: Any, *args: Any, **keywords: Any) -> Any:
    """Only a GPU takes integers, as a mixture of experts gives it."""
    return histc(input.float(), *args, **keywords).to(input.dtype)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Any:
    """A GPU's fused kernels also take dropout, for which a CPU makes the whole matrix of scores."""
    attention = torch.ops.aten.scaled_dot_product_attention.default
    return attention.decompose(query, key, value, mask, 0.0, is_causal, **keywords)
