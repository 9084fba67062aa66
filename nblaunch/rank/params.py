"""`cfg.params`: a dict of the `--set` values that notices which of them are read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from nblaunch.rank.settings import Settings


class Params(dict[str, Any]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.params)
        self._settings = settings

    def _use(self, *keys: str) -> None:
        self._settings.use(*(f"params.{key}" for key in keys if key in self))

    def __getitem__(self, key: str) -> Any:
        self._use(key)
        return super().__getitem__(key)

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(f"{key} is not set. Launch with --set {key}=VALUE, or use params.get().")

    def get(self, key: str, default: Any = None) -> Any:
        self._use(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._use(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._use(key)
        return super().setdefault(key, default)

    def items(self) -> Any:
        self._use(*self)
        return super().items()

    def values(self) -> Any:
        self._use(*self)
        return super().values()

    def __iter__(self) -> Iterator[str]:
        """Overridden so that `**params`, `dict(params)` and `|` go through `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
