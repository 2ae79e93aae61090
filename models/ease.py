"""EASE: Steck, "Embarrassingly Shallow Autoencoders for Sparse Data", WWW 2019."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from slatewise.features.compiled import Array
from slatewise.models.interactions import Interactions, indicator, most_popular

MAX_ITEMS = 10_000
"""The weights of this many items take 400 MB."""


@dataclass(frozen=True)
class Ease:
    """A linear model that predicts each item from the user's other items."""

    n_items: int
    modelled: Array
    """int32[m]: the items that have weights, ascending. All others score 0."""
    weights: Array
    """float32[m, m]: what the row's item adds to the score of the column's."""

    @classmethod
    def fit(cls, interactions: Interactions, l2: float = 200.0, max_items: int = MAX_ITEMS) -> "Ease":
        """Fit the `max_items` items that have the most users."""
        consumed = interactions.user_items()
        modelled = most_popular(consumed.sum(axis=0), max_items)
        return cls(interactions.n_items, modelled, ease_weights(consumed[:, modelled], l2))

    def scores(self, history_starts: Array, history_items: Array) -> Array:
        """float32[n, items], for histories given as int64[n + 1] starts into int32 items."""
        histories = indicator(history_starts, history_items, self.n_items)
        scores = np.zeros(histories.shape, np.float32)
        scores[:, self.modelled] = histories[:, self.modelled] @ self.weights
        return scores


def ease_weights(consumed: sparse.csr_array, l2: float) -> Array:
    """float32[m, m]: the closed-form weights, with a zero diagonal, for `consumed` (float32[users, m])."""
    gram = (consumed.T @ consumed).toarray(order="F")
    if not gram.size:
        return np.zeros(gram.shape, np.float32)
    gram[np.diag_indices_from(gram)] += l2
    inverse = linalg.inv(gram, overwrite_a=True, check_finite=False)
    # The inverse is symmetric, so its transpose is the same matrix with contiguous rows.
    weights: Array = np.ascontiguousarray(inverse.T)
    weights /= -weights.diagonal().copy()
    np.fill_diagonal(weights, 0)
    return weights
