"""What a team could use instead: EASE or recent popularity for candidates, and MMR or DPP to diversify."""

from importlib.util import find_spec

import numpy as np

from slatewise.features.arrays import ranges, starts_kept, starts_of
from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.keys import look_up
from slatewise.features.moments import Moments
from slatewise.models.ease import Ease
from slatewise.models.interactions import indicator, most_popular
from slatewise.models.orders import Wish
from slatewise.models.served_candidates import to_interactions

CANDIDATES = 100
#: pyversity's `diversity`, from the ranker's order to all but ignoring it.
TRADE_OFFS = {"MMR": (0.1, 0.2, 0.3, 0.4, 0.5, 0.7), "DPP": (0.3, 0.5, 0.6, 0.7, 0.8, 0.9)}
HAS_PYVERSITY = find_spec("pyversity") is not None

_EASE_ITEMS, _EASE_L2 = 4000, 500.0
_RECENT_SHARE = 0.1
#: Popularity ranks what EASE has nothing to say about.
_POPULARITY_WEIGHT = 1e-5


class Ranker:
    """Ranks the most watched items that the catalogue has, from watches in time order."""

    def __init__(self, users: Array, items: Array, catalog: Catalog, *, personal: bool) -> None:
        self._catalog = catalog
        keys, numbers = np.unique(items, return_inverse=True)
        recent = np.bincount(numbers[int(len(items) * (1 - _RECENT_SHARE)) :], minlength=len(keys))
        popularity = recent + np.bincount(numbers) / len(items)
        self._weights = None
        if personal:
            ease = Ease.fit(to_interactions(users, items, None, catalog)[0], _EASE_L2, _EASE_ITEMS)
            kept, self._weights = ease.modelled, ease.weights
        else:
            kept = most_popular(popularity, _EASE_ITEMS)
        self._keys, self._popularity = keys[kept], (popularity[kept] / popularity.max()).astype(np.float32)

    def requests(self, moments: Moments) -> list[Wish]:
        """For each moment, a request with the best candidates that are not in its history."""
        begins, ends = moments.history_spans.T
        history = look_up(self._keys, moments.history_keys[ranges(begins, ends - begins)])
        starts = starts_kept(starts_of(ends - begins), history != UNKNOWN)
        watched = indicator(starts, history[history != UNKNOWN], len(self._keys))
        scores = np.tile(self._popularity, (len(begins), 1))
        if self._weights is not None:
            scores = np.maximum(watched @ self._weights, 0) + _POPULARITY_WEIGHT * scores
        rows = self._catalog.rows_of(self._keys)
        scores[watched.nonzero()] = scores[:, (rows == UNKNOWN) | self._catalog.arrays.items["deleted"][rows]] = -1
        best = np.argpartition(-scores, min(CANDIDATES, len(rows)) - 1, axis=1)[:, :CANDIDATES]
        requests = []
        for found, values in zip(best, np.take_along_axis(scores, best, axis=1), strict=True):
            order = np.lexsort((found, -values))[: np.count_nonzero(values >= 0)]
            item_ids = [self._catalog.ids[row] for row in rows[found[order]].tolist()]
            requests.append(Wish.of(item_ids, values[order].tolist()))
        return requests


def diversified(name: str, trade_off: float, topic_vectors: Array, relevance: Array, size: int) -> Array:
    """Candidate numbers, from f4[candidates, topics] and f[candidates]."""
    import pyversity

    if not topic_vectors.size:
        return np.argsort(-relevance, kind="stable")[:size]
    return pyversity.diversify(topic_vectors, relevance, size, name.lower(), trade_off).indices
