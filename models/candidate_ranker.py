"""The blend's weights: a linear score of a shortlisted item's features, corrected by one hidden layer."""

from typing import NamedTuple

import numpy as np

from slatewise.features.compiled import Array, step
from slatewise.models.candidate_shortlist import FEATURES, Shortlists
from slatewise.models.retrieval_selection import write_best


class Ranker(NamedTuple):
    """Gives the log odds that an item is consumed next, up to a constant for each shortlist."""

    linear: Array
    """float32[FEATURES]."""
    hidden: Array
    """float32[units, FEATURES]."""
    hidden_bias: Array
    """float32[units]."""
    output: Array
    """float32[units]."""

    def rank(self, shortlists: Shortlists, items: Array, logits: Array) -> None:
        """Write each shortlist's best into `items` (int32[n, count]) and `logits` (float32[n, count])."""
        _rank(*self, *shortlists, np.empty(shortlists.items.shape[1], np.float32), items, logits)


@step
def _rank(
    linear: Array,
    hidden: Array,
    hidden_bias: Array,
    output: Array,
    sizes: Array,
    items: Array,
    features: Array,
    logits: Array,
    best_items: Array,
    best_logits: Array,
) -> None:
    for row in range(len(sizes)):
        for j in range(sizes[row]):
            logit = np.float32(0)
            for f in range(FEATURES):
                logit += linear[f] * features[row, f, j]
            logits[j] = logit
        for unit in range(len(output)):
            for j in range(sizes[row]):
                activation = hidden_bias[unit]
                for f in range(FEATURES):
                    activation += hidden[unit, f] * features[row, f, j]
                logits[j] += output[unit] * max(activation, np.float32(0))
        write_best(items[row], logits, sizes[row], best_items[row], best_logits[row])
