"""Stands on a rank for a global that was not sent, where code could tell that it is missing.

`"log" in globals()` and `isinstance` answer as in the kernel. Any use raises, and says why.
"""

import sys
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from nblaunch.errors import LaunchError
from nblaunch.shipping.definitions import look_up

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_USES = (
    *"getattr setattr delattr getitem setitem delitem contains len iter next enter exit".split(),  # noqa: SIM905
    *"bool int float index str format fspath hash eq ne lt le gt ge neg abs invert".split(),  # noqa: SIM905
    *(side + name for name in _OPERATORS.split() for side in ("", "r")),
    "reduce_ex",
)


@dataclass(frozen=True)
class ValueKind:
    """What a rank knows of a value that it does not have."""

    classes: list[str]  # as "module:qualname", in the order of the MRO
    is_callable: bool

    @classmethod
    def of(cls, value: Any) -> "ValueKind":
        return cls(
            [f"{k.__module__}:{k.__qualname__}" for k in type(value).__mro__], callable(value)
        )

    def nearest_class(self) -> type:
        """Imports nothing: code that asks whether a value is of a class has loaded that class."""
        places = (name.split(":") for name in self.classes)
        found = (look_up(getattr(sys.modules.get(m), "__dict__", {}), name) for m, name in places)
        return cast(type, next(kind for kind in found if issubclass(type(kind), type)))


def placeholder(kind: ValueKind, reason: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise LaunchError(f"The notebook's {reason}")

    body: dict[str, Any] = {f"__{use}__": refuse for use in _USES}
    body["__class__"] = property(lambda _: kind.nearest_class())
    body["__repr__"] = lambda _: f"<not sent: {reason}>"
    if kind.is_callable:
        body["__call__"] = refuse
    return type(kind.classes[0].partition(":")[2], (), body)()
