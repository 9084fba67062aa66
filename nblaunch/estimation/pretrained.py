"""transformers' `from_pretrained` builds the model from its config, and reads no weights."""

import copy
from types import ModuleType
from typing import Any

import torch

from nblaunch.compat import pretrained as compat
from nblaunch.estimation.protocol import note, refuse

# The keywords of `from_pretrained`, by what they are about.
_OF_THE_FILES = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)
_OF_THE_LOADING = (
    *("_commit_hash", "_fast_init", "_from_auto", "_from_pipeline", "adapter_kwargs"),
    *("disable_mmap", "generation_config", "ignore_mismatched_sizes", "key_mapping"),
    *("low_cpu_mem_usage", "max_memory", "offload_buffers", "offload_folder", "offload_state_dict"),
    *("state_dict", "trust_remote_code", "use_kernels", "use_safetensors", "variant"),
    *("weights_only", "name_or_path", "code_revision", "tqdm_class"),
)
_QUANTIZED = ("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file")
_SPLIT = ("distributed_config", "tp_plan", "tp_size", "device_mesh")


def skip_weights(module: ModuleType) -> None:
    module.PreTrainedModel.from_pretrained = classmethod(_from_pretrained)


def _from_pretrained(
    cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **keywords: Any
) -> Any:
    name, keywords = pretrained_model_name_or_path, _without(keywords, _OF_THE_LOADING)
    files = {key: keywords.pop(key) for key in _OF_THE_FILES if key in keywords}
    dtypes = [keywords.pop(key, None) for key in ("dtype", "torch_dtype")]
    device = _device(keywords.pop("device_map", None))
    with_details = keywords.pop("output_loading_info", False)
    if any(keywords.get(key) for key in _SPLIT):
        refuse("A model that from_pretrained splits is not followed. Split it with cfg.wrap().")
    if args:
        refuse("from_pretrained is not followed with a model's own arguments. Give them by name.")
    if hasattr(config, "to_dict"):
        config = copy.deepcopy(config)
    else:
        load = cls.config_class.from_pretrained
        config, keywords = load(config or name, return_unused_kwargs=True, **files, **keywords)
    if any(keywords.get(key) or getattr(config, key, None) for key in _QUANTIZED):
        refuse("The size of a quantized model is known only once its weights are loaded.")
    config.name_or_path = str(name)
    dtype = _dtype(dtypes[0] or dtypes[1], config)
    keywords = _without(keywords, (*_OF_THE_LOADING, *_OF_THE_FILES, *_QUANTIZED, *_SPLIT))
    model = compat.model_from_config(cls, config, dtype, keywords).eval()
    model = model if device is None else model.to(device)
    return (model, {"missing_keys": [], "unexpected_keys": []}) if with_details else model


def _without(keywords: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in names}


def _dtype(asked: Any, config: Any) -> Any:
    if asked is None and not compat.loads_saved_dtype():
        return torch.get_default_dtype()
    if asked in (None, "auto") and (asked := compat.saved_dtype(config)) is None:
        note("The model's config names no dtype, so its weights count as float32.")
        return torch.float32
    if isinstance(asked, dict):
        refuse("A model with a dtype for each of its parts is not followed. Give one dtype.")
    return getattr(torch, asked) if isinstance(asked, str) else asked


def _device(device_map: Any) -> Any:
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        return next(iter(device_map.values()))
    if device_map == "auto" and torch.cuda.device_count() < 2:
        return "cuda" if torch.cuda.is_available() else None
    if isinstance(device_map, dict) or device_map in ("auto", "balanced", "sequential"):
        refuse("A device_map that spreads a model over several devices is not followed.")
    return device_map
