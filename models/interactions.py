"""What the candidate models train on: who consumed which items, as arrays."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from slatewise.features.arrays import ranges, starts_kept, starts_of
from slatewise.features.compiled import Array


@dataclass(frozen=True)
class Interactions:
    """Each user's consumed items and each item's topics. Users, items and topics are numbered from 0."""

    user_starts: Array
    """int64[users + 1]: user u's items are `items[user_starts[u] : user_starts[u + 1]]`."""
    items: Array
    """int32[edges]: oldest first for each user, with repeats."""
    times_ms: Array | None
    """int64[edges], or None if the order of a user's items is unknown."""
    topic_starts: Array
    """int64[items + 1]: item j's topics are `topics[topic_starts[j] : topic_starts[j + 1]]`."""
    topics: Array
    """int32[topic_starts[-1]]."""

    @property
    def n_users(self) -> int:
        return len(self.user_starts) - 1

    @property
    def n_items(self) -> int:
        return len(self.topic_starts) - 1

    def edge_users(self) -> Array:
        """int32[edges]: the user of each edge."""
        return row_numbers(self.user_starts)

    def user_items(self) -> sparse.csr_array:
        """float32[users, items]: 1 where the user consumed the item, however often."""
        return indicator(self.user_starts, self.items, self.n_items)

    def item_topics(self) -> sparse.csr_array:
        """float32[items, topics]: 1 where the item has the topic."""
        return indicator(self.topic_starts, self.topics, int(self.topics.max(initial=0)) + 1)

    def select(self, keep: Array) -> "Interactions":
        """The same users and items, with only the edges where `keep` (bool[edges]) is true."""
        user_starts = starts_kept(self.user_starts, keep)
        times_ms = None if self.times_ms is None else self.times_ms[keep]
        return Interactions(user_starts, self.items[keep], times_ms, self.topic_starts, self.topics)


def row_numbers(starts: Array) -> Array:
    """int32[starts[-1]]: the row of each entry, for rows that begin at `starts` (int64[rows + 1])."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


def indicator(starts: Array, columns: Array, width: int) -> sparse.csr_array:
    """float32[rows, width]: 1 at the columns that each row lists."""
    ones = np.ones(len(columns), np.float32)
    # Copied, since summing duplicates sorts the columns in place.
    matrix = sparse.csr_array((ones, columns, starts), shape=(len(starts) - 1, width), copy=True)
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def most_popular(counts: Array, limit: int) -> Array:
    """int32[at most limit]: the items with the highest non-zero `counts` ([items]), in item order."""
    best = np.argsort(-counts, kind="stable")[:limit]
    return np.sort(best[counts[best] > 0]).astype(np.int32)


def spans(items: Array, begins: Array, ends: Array) -> tuple[Array, Array]:
    """The slices `items[begins[i] : ends[i]]` as rows: int64[n + 1] starts, and the items end to end."""
    return starts_of(ends - begins), items[ranges(begins, ends - begins)]
