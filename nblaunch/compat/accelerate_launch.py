"""The private parts of `accelerate launch` that turn its flags and its YAML into variables."""

from collections.abc import Callable, Sequence
from typing import Any

from nblaunch.compat.private import Unsupported, private

_FEATURE = "An estimate of `accelerate launch`"
# Each function that would start the ranks, and the one that gives it their environment.
_LAUNCHERS = {
    "simple_launcher": "prepare_simple_launcher_cmd_env",
    "multi_gpu_launcher": "prepare_multi_gpu_env",
    "deepspeed_launcher": "prepare_deepspeed_cmd_env",
}
_OTHER_LAUNCHERS = ("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher")


def rank_environment(words: Sequence[str]) -> dict[str, str]:
    """What `accelerate launch WORDS` gives its ranks. After it, this process can launch nothing."""
    from accelerate.commands import launch

    found: dict[str, str] = {}

    def recorder(prepare: Callable[[Any], Any]) -> Callable[[Any], None]:
        def record(args: Any) -> None:
            result = prepare(args)
            found.update(result[1] if isinstance(result, tuple) else result)

        return record

    for name, prepare in _LAUNCHERS.items():
        private(launch, name, _FEATURE)
        setattr(launch, name, recorder(private(launch, prepare, _FEATURE)))
    vars(launch).update(dict.fromkeys(_OTHER_LAUNCHERS, lambda *args: None))
    launch.launch_command(launch.launch_command_parser().parse_args(words))
    if not found:
        raise Unsupported(f"{_FEATURE} needs ranks on GPUs or on a CPU.")
    return found
