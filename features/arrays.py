"""Growing and slicing flat arrays."""

import numpy as np

from slatewise.features.compiled import Array


def with_room(array: Array, needed: int) -> Array:
    """The array, or a longer copy padded with zeros. Growing by half keeps appends cheap."""
    if needed <= len(array):
        return array
    return np.concatenate([array, np.zeros(max(needed - len(array), len(array) // 2), array.dtype)])


def ranges(starts: Array, counts: Array) -> Array:
    """The concatenation of `range(start, start + count)` over both arrays."""
    ends = np.cumsum(counts)
    indices: Array = np.repeat(starts - (ends - counts), counts) + np.arange(counts.sum())
    return indices


def starts_of(counts: Array) -> Array:
    """i8[rows + 1]: where each row of these lengths begins when they lie end to end, and where the last ends."""
    return np.append(0, np.cumsum(counts))


def starts_kept(starts: Array, keep: Array) -> Array:
    """The same rows' starts, once only the entries where `keep` (bool[entries]) is true are left."""
    kept: Array = starts_of(keep)[starts]
    return kept
