"""Means over users, with intervals from resampling users. Every method sees the same resamples, so they are paired."""

import numpy as np
from pydantic import BaseModel

from slatewise.features.compiled import Array

_RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50


class Estimate(BaseModel):
    """With its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Array) -> "Estimate":
        """From f[1 + resamples], whose first entry is of the users as they are."""
        finite = draws[1:][np.isfinite(draws[1:])]
        low, high = np.percentile(finite, (2.5, 97.5)) if len(finite) else (np.nan, np.nan)
        return cls(value=draws[0] if np.isfinite(draws[0]) else np.nan, low=low, high=high)


def ratio(above: Array, below: Array) -> Array:
    """NaN where there is nothing to divide by."""
    shape = np.broadcast_shapes(above.shape, below.shape)
    quotients: Array = np.divide(above, below, out=np.full(shape, np.nan), where=below != 0)
    return quotients


def user_means(users: Array, values: Array) -> Array:
    """f[distinct users, columns] from f[rows, columns], passing over NaN. A heavy user then counts once."""
    distinct, numbers = np.unique(users, return_inverse=True)
    sums, counts = np.zeros((2, len(distinct), values.shape[1]))
    np.add.at(sums, numbers, np.nan_to_num(values))
    np.add.at(counts, numbers, ~np.isnan(values))
    return ratio(sums, counts)


def resampled_means(values: Array, seed: int = 0) -> Array:
    """f[1 + resamples, columns] from f[users, columns], passing over NaN."""
    rng, known, filled = (np.random.default_rng(seed), (~np.isnan(values)).astype(np.float64), np.nan_to_num(values))
    draws = [ratio(filled.sum(axis=0), known.sum(axis=0))[None]]
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        picks = rng.integers(max(len(values), 1), size=(_RESAMPLES_AT_ONCE, len(values)))
        weights = np.stack([np.bincount(pick, minlength=len(values)) for pick in picks])
        draws.append(ratio(weights @ filled, weights @ known))
    return np.concatenate(draws)
