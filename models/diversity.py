"""Where a user's diversity score stands among users with as long a history.

After Liang et al., "Enhancing Domain-Level and User-Level Adaptivity in Diversified Recommendation" (SIGIR 2021).
"""

import numpy as np

from slatewise.features.compiled import Array

#: The score falls as a history grows, so each band of lengths has percentiles of its own.
_BAND_STARTS = np.unique(np.geomspace(1, 1000, 32).round())
_STEPS = 200
TABLE_SHAPE = (len(_BAND_STARTS) + 1, _STEPS + 1)
#: Imagined users at the median, so that a band with few users says little.
_PSEUDO_USERS = 5


def _cells(sample_sizes: Array, scores: Array) -> tuple[Array, Array]:
    # The root gives long histories, whose scores are all small, finer steps.
    return np.searchsorted(_BAND_STARTS, sample_sizes, "right"), (np.sqrt(scores) * _STEPS).astype(np.int64)


def percentile_table(user_keys: Array, sample_sizes: Array, scores: Array) -> Array:
    """f4[TABLE_SHAPE], from rows in time order. A user counts once in each band, with their last score there."""
    bands, steps = _cells(sample_sizes, scores)
    _, last = np.unique((user_keys + bands)[::-1], return_index=True)
    counts = np.zeros(TABLE_SHAPE)
    np.add.at(counts, (bands[::-1][last], steps[::-1][last]), 1)
    mid_ranks = counts.cumsum(axis=1) - counts / 2 + _PSEUDO_USERS / 2
    table: Array = (mid_ranks / (counts.sum(axis=1, keepdims=True) + _PSEUDO_USERS)).astype(np.float32)
    return table


def percentiles(table: Array, sample_sizes: Array, scores: Array) -> Array:
    """From 0, the most focused, to 1."""
    found: Array = table[_cells(sample_sizes, scores)]
    return found


def domain_skewness(user_keys: Array, scores: Array) -> float:
    """Of each user's last score, from rows in time order."""
    return skewness(scores[::-1][np.unique(user_keys[::-1], return_index=True)[1]])


def skewness(values: Array) -> float:
    """The third standardised moment of f[n], or 0 if they do not vary."""
    spread = values.std() if len(values) else 0
    return float((((values - values.mean()) / spread) ** 3).mean()) if spread > 1e-9 else 0.0
