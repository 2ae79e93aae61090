"""EDUA's attention over neighbourhoods, as compiled loops that training and serving share.

Gathering each neighbour's vector into a tensor first would cost several times the arithmetic.
"""

import math
from collections.abc import Callable
from typing import cast

import numba
import numpy as np

from slatewise.features.compiled import Array, step


def _dot(left: Array, i: int, right: Array, j: int) -> float:
    """Row i of `left` times row j of `right`, both float32[..., width]."""
    total = np.float32(0)
    for d in range(left.shape[1]):
        total += left[i, d] * right[j, d]
    return total  # type: ignore[return-value]


# A sum only vectorises if it may be reordered. The order is fixed at compile time, so results repeat.
dot = cast(
    Callable[[Array, int, Array, int], float],
    numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, forceinline=True, _nrt=False)(_dot),
)


@step
def attend(keys: Array, table: Array, starts: Array, members: Array, weights: Array, pooled: Array) -> None:
    """Add to `pooled` each row's members, weighted by the softmax of their products with its key.

    keys, pooled: float32[n, width]. table: float32[m, width]. starts: int64[n + 1], into `members`
    (int32[...], rows of the table) and `weights` (float32[...], which receives the softmax).
    """
    for row in range(len(keys)):
        highest = np.float32(-np.inf)
        for at in range(starts[row], starts[row + 1]):
            weights[at] = dot(keys, row, table, members[at])
            highest = max(highest, weights[at])
        total = np.float32(0)
        for at in range(starts[row], starts[row + 1]):
            weights[at] = math.exp(weights[at] - highest)
            total += weights[at]
        for at in range(starts[row], starts[row + 1]):
            weight, member = weights[at] / total, members[at]
            weights[at] = weight
            for d in range(table.shape[1]):
                pooled[row, d] += weight * table[member, d]


@step
def attend_backward(
    keys: Array,
    table: Array,
    starts: Array,
    members: Array,
    weights: Array,
    pooled: Array,
    pooled_gradient: Array,
    key_gradient: Array,
    table_gradient: Array,
) -> None:
    """Add the gradients of `attend` to the last two arguments. Each has the shape of what it is named for."""
    for row in range(len(keys)):
        mean_pull = dot(pooled_gradient, row, pooled, row)
        for at in range(starts[row], starts[row + 1]):
            weight, member = weights[at], members[at]
            logit_gradient = weight * (dot(pooled_gradient, row, table, member) - mean_pull)
            for d in range(table.shape[1]):
                key_gradient[row, d] += logit_gradient * table[member, d]
            for d in range(table.shape[1]):
                table_gradient[member, d] += weight * pooled_gradient[row, d] + logit_gradient * keys[row, d]
