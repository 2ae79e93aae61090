"""The counted signals that the blend sets beside EDUA: item-to-item links, popularity and topics."""

from typing import NamedTuple

import numpy as np

from slatewise.features.arrays import starts_of
from slatewise.features.compiled import Array, step
from slatewise.models.ease import ease_weights
from slatewise.models.interactions import Interactions, most_popular
from slatewise.models.retrieval_selection import write_best

LINK_KINDS = 2
"""EASE's largest weights, then how often two items are consumed close together."""
HISTORY = 200
"""How many of the newest watches the signals look at."""
AGE_HALF_LIVES = (60.0, 8.0, 1.5)
"""In watches. Each link counts once for each, so that the ranker can weigh taste against the moment."""
POPULARITY_HALF_LIVES = (0.03, 0.15, np.inf)
"""As shares of all interactions, which suits a fortnight of data as well as twenty years."""

_WINDOW = 30
"""Two items are close together if a user consumed them within this many watches."""
_BACKWARD = 0.35
"""What came before an item counts this much, against 1 for what came after."""
_LINK_HALF_LIFE = 0.3
"""As a share of all interactions."""
_SHRINKAGE = 3.0
"""Added to each item's count, so that one chance meeting of two rare items makes no strong link."""
_FULL_DEPTH_AGES = 10
"""The newest watches have all their links followed, and older ones ever fewer. This bounds a row's cost."""


class Signals(NamedTuple):
    """Tables that grow with the items and links, never with the square of the catalogue."""

    link_starts: Array
    """int64[LINK_KINDS * items + 1]: row `kind * items + item` lists that item's links, strongest first."""
    link_items: Array
    """int32[links]."""
    link_strengths: Array
    """float32[links]: positive, and about 1 for an item's strongest."""
    age_weights: Array
    """float32[HISTORY, len(AGE_HALF_LIVES)]: by the number of newer watches."""
    age_depths: Array
    """int32[HISTORY]: how many of an item's links are followed at that age."""
    popularity: Array
    """float32[items, len(POPULARITY_HALF_LIVES)]: see `log_popularity`."""
    topic_starts: Array
    """int64[items + 1]."""
    topics: Array
    """int32[...]."""


def count_signals(interactions: Interactions, links: int, ease_items: int, ease_l2: float) -> Signals:
    """Keep up to `links` links of each kind for each item. EASE covers the `ease_items` most popular."""
    tables = [_ease_links(interactions, links, ease_items, ease_l2), _nearby_links(interactions, links)]
    counts, items, strengths = (np.concatenate(parts) for parts in zip(*tables, strict=True))
    ages = np.arange(HISTORY) * (interactions.times_ms is not None)
    return Signals(
        link_starts=starts_of(counts),
        link_items=items,
        link_strengths=strengths,
        age_weights=np.exp2(-ages[:, None] / AGE_HALF_LIVES).astype(np.float32),
        age_depths=(links * np.minimum(_FULL_DEPTH_AGES / (ages + 1), 1)).round().astype(np.int32),
        popularity=log_popularity(interactions),
        topic_starts=interactions.topic_starts.astype(np.int64),
        topics=interactions.topics.astype(np.int32),
    )


def log_popularity(interactions: Interactions) -> Array:
    """float32[items, half-lives], most recent first: log(1 + each item's decayed count over the mean)."""
    columns = []
    ages = _edge_ages(interactions)
    for half_life in POPULARITY_HALF_LIVES:
        counts = np.bincount(interactions.items, np.exp2(-ages / half_life), interactions.n_items)
        columns.append(np.log1p(counts / counts[counts > 0].mean()) if counts.any() else counts)
    return np.stack(columns, axis=1).astype(np.float32)


def _edge_ages(interactions: Interactions) -> Array:
    """float64[edges]: the share of all interactions that are newer than each."""
    times = interactions.times_ms
    if times is None:
        return np.zeros(len(interactions.items))
    ages: Array = 1 - np.searchsorted(np.sort(times), times, side="right") / max(len(times), 1)
    return ages


def _user_weights(interactions: Interactions) -> Array:
    """float32[users], 1 on average over edges. Two items of a short history say more about each other."""
    lengths = np.maximum(np.diff(interactions.user_starts), 1)
    weights = lengths**-0.5
    scaled: Array = weights * lengths.sum() / max(weights @ lengths, 1)
    return scaled.astype(np.float32)


def _ease_links(interactions: Interactions, links: int, limit: int, l2: float) -> tuple[Array, Array, Array]:
    consumed = interactions.user_items()
    user_counts = consumed.sum(axis=0)
    # An item with one user teaches EASE next to nothing, and the fit is cubic in the items.
    modelled = most_popular(user_counts * (user_counts > 1), limit)
    weights = ease_weights(consumed[:, modelled] * np.sqrt(_user_weights(interactions))[:, None], l2)
    items = np.zeros((len(modelled), links), np.int32)
    strengths = np.zeros(items.shape, np.float32)
    for row in range(len(modelled)):
        positive = np.flatnonzero(weights[row] > 0)
        write_best(modelled[positive], weights[row, positive], len(positive), items[row], strengths[row])
    return _pack(modelled, items, strengths, interactions.n_items)


def _nearby_links(interactions: Interactions, links: int) -> tuple[Array, Array, Array]:
    n_items, items = interactions.n_items, interactions.items.astype(np.int32)
    offsets = np.arange(-_WINDOW, _WINDOW + 1)
    closeness = np.ones(len(offsets))
    if interactions.times_ms is not None:
        closeness = np.where(offsets < 0, _BACKWARD, 1) / np.sqrt(np.maximum(abs(offsets), 1))
    edge_weights = np.exp2(-_edge_ages(interactions) / _LINK_HALF_LIFE)
    damping = (np.bincount(items, edge_weights, n_items) + _SHRINKAGE) ** -0.5
    sources, counts = np.unique(items, return_counts=True)
    linked = np.zeros((len(sources), links), np.int32)
    strengths = np.zeros(linked.shape, np.float32)
    _link_nearby(
        items,
        interactions.edge_users(),
        np.argsort(items, kind="stable"),
        starts_of(counts),
        (closeness, edge_weights, damping),
        (np.zeros(n_items), np.empty(n_items + 1, np.int32), np.empty(n_items, np.float32)),
        linked,
        strengths,
    )
    return _pack(sources, linked, strengths, n_items)


@step
def _link_nearby(
    items: Array,
    users: Array,
    edges_by_item: Array,
    item_starts: Array,
    weights: tuple[Array, Array, Array],
    scratch: tuple[Array, Array, Array],
    linked: Array,
    strengths: Array,
) -> None:
    """For each consumed item, the items most often within a window of it, by a damped cosine.

    items, users: int32[edges]. item_starts: int64[sources + 1], into `edges_by_item` (int64[edges]).
    weights: by offset ([2 * window + 1]), by edge and by item. linked, strengths: [sources, links].
    """
    closeness, edge_weights, damping = weights
    totals, met, met_strengths = scratch
    window = len(closeness) // 2
    for row in range(len(linked)):
        source, size = items[edges_by_item[item_starts[row]]], 0
        for at in range(item_starts[row], item_starts[row + 1]):
            edge = edges_by_item[at]
            for other in range(max(edge - window, 0), min(edge + window + 1, len(items))):
                if users[other] == users[edge] and items[other] != source:
                    met[size] = items[other]
                    size += totals[items[other]] == 0
                    totals[items[other]] += closeness[other - edge + window] * edge_weights[edge]
        for j in range(size):
            met_strengths[j] = totals[met[j]] * damping[source] * damping[met[j]]
            totals[met[j]] = 0
        write_best(met, met_strengths, size, linked[row], strengths[row])


def _pack(sources: Array, items: Array, strengths: Array, n_items: int) -> tuple[Array, Array, Array]:
    """Each item's number of positive links, and those links, from tables of shape [sources, links]."""
    kept = strengths > 0
    counts = np.zeros(n_items, np.int64)
    counts[sources] = kept.sum(axis=1)
    scale = strengths[kept[:, 0], 0].mean() if kept.any() else 1
    return counts, items[kept], strengths[kept] / scale
