"""Counts the FLOPs of matrix products, convolutions and attention, as torch's counter does."""

import math
from typing import Any

from nblaunch.compat.dispatch import Operator
from nblaunch.estimation.protocol import note

# In any other namespace, an operator with no formula may be a library's own matrix product.
_TORCH = ("aten", "prims", "fsdp", "_c10d", "_dtensor")
_NO_FORMULA = {"mkldnn_rnn_layer", "_trilinear", "_int_mm", "addbmm", "addmm_", "baddbmm_"}


class FlopCount:
    def __init__(self) -> None:
        self.total = 0
        self.is_complete = True

    def add(self, operator: Operator, args: Any, result: Any, by_formula: int | None) -> None:
        if by_formula is not None:
            self.total += by_formula
        elif operator.name == "_grouped_mm":  # of a mixture of experts
            left, right = args[:2]
            shares_inner_size = left.dim() == right.dim() == 2  # among the groups
            self.total += 2 * math.prod(result.shape[shares_inner_size:]) * left.shape[-1]
        elif operator.name in _NO_FORMULA or not operator.namespace.startswith(_TORCH):
            self.is_complete = False
            note(f"The FLOPs are not known, as torch has no formula for {operator.name}.")
