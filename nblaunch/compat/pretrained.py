"""How each version of transformers chooses a model's type, and builds a model with no weights."""

from typing import Any

from nblaunch.compat.private import private
from nblaunch.compat.versions import is_before


def loads_saved_dtype() -> bool:
    """Whether `from_pretrained` takes the checkpoint's type if it is given none."""
    return not is_before("transformers", "5.0")


def saved_dtype(config: Any) -> Any:
    return getattr(config, _dtype_key(), None)


def model_from_config(cls: Any, config: Any, dtype: Any, keywords: dict[str, Any]) -> Any:
    build = private(cls, "_from_config", "An estimate of from_pretrained")
    return build(config, **{_dtype_key(): dtype}, **keywords)


def _dtype_key() -> str:
    return "torch_dtype" if is_before("transformers", "4.56") else "dtype"
