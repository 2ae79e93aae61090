"""The graph of users and items as EDUA samples it: diversity scores, the two samplers, neighbourhoods."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from slatewise.features.arrays import starts_kept, starts_of
from slatewise.features.compiled import Array
from slatewise.models.diversity import skewness
from slatewise.models.interactions import Interactions, row_numbers

SKEWED_FROM = 0.5
"""A domain is skewed if its diversity scores have at least this much skewness, of either sign."""


class Neighbourhoods(NamedTuple):
    """A list of members for each row."""

    starts: Array
    """int64[rows + 1]."""
    members: Array
    """int32[starts[-1]]."""

    def windows(self, rows: Array, firsts: Array, size: int, left_out: Array) -> "Neighbourhoods":
        """Up to `size` consecutive members of each of `rows`, from position `firsts`, wrapping round.

        rows, firsts, left_out: int[n]. A row's `left_out` member is dropped from its window.
        """
        begins = self.starts[rows]
        lengths = self.starts[rows + 1] - begins
        sizes = np.minimum(lengths, size)
        starts = starts_of(sizes)
        positions = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], sizes)
        members = self.members[np.repeat(begins, sizes) + positions % np.repeat(lengths, sizes)]
        kept = members != np.repeat(left_out, sizes)
        return Neighbourhoods(starts_kept(starts, kept), members[kept])


class EduaGraph:
    """Each distinct (user, item) pair is an edge. A user's edges are numbered consecutively, oldest first."""

    def __init__(self, interactions: Interactions) -> None:
        pairs = interactions.edge_users().astype(np.int64) * interactions.n_items + interactions.items
        is_first = np.zeros(len(pairs), bool)
        is_first[np.unique(pairs, return_index=True)[1]] = True
        distinct = interactions.select(is_first)

        self.ordered = interactions.times_ms is not None
        self.edge_users = distinct.edge_users()
        self.consumed = distinct.user_items()
        by_item = self.consumed.tocsc()
        self.items_of = Neighbourhoods(distinct.user_starts, distinct.items.astype(np.int32))
        self.users_of = Neighbourhoods(by_item.indptr.astype(np.int64), by_item.indices.astype(np.int32))

        item_topics = interactions.item_topics()
        topic_counts = self.consumed @ item_topics
        item_counts = np.diff(distinct.user_starts)
        self.diversity = np.minimum(np.diff(topic_counts.indptr) / np.maximum(item_counts, 1), 1)
        self.skewed = abs(skewness(self.diversity[item_counts > 0])) >= SKEWED_FROM
        self._cumulative_chances = np.cumsum(self._adaptive_chances(item_topics))

    def sample_conventional(self, count: int, rng: np.random.Generator) -> Array:
        """int64[count]: edges drawn uniformly."""
        return rng.integers(len(self.edge_users), size=count)

    def sample_adaptive(self, users: Array, rng: np.random.Generator) -> Array:
        """int64[n]: an edge of each of `users` (int[n], each with an edge), by the reversed sampler."""
        first, last = self.items_of.starts[users], self.items_of.starts[users + 1] - 1
        # Each user's chances add up to 1, so their share of the running total is the unit below its end.
        drawn = np.searchsorted(self._cumulative_chances, self._cumulative_chances[last] - rng.random(len(users)))
        edges: Array = np.clip(drawn, first, last)
        return edges

    def conventional_weights(self, users: Array, progress: float) -> Array:
        """float[n]: the conventional branch's share of each user's loss, at `progress` (epoch / epochs)."""
        alpha: Array = self.diversity[users] * progress
        return 1 - alpha if self.skewed else alpha

    def _adaptive_chances(self, item_topics: sparse.csr_array) -> Array:
        """float64[edges]: the chance that the reversed sampler picks each edge, given its user.

        It draws topic i in proportion to 1 / N_i with probability d_u and to N_i otherwise, then one of
        the user's N_i items in it. Items without a topic count as one more topic.
        """
        topicless = sparse.csr_array((np.diff(item_topics.indptr) == 0)[:, None])
        edge_topics = sparse.hstack([item_topics, topicless], format="csr")[self.items_of.members]
        edges = row_numbers(edge_topics.indptr)
        users = self.edge_users[edges]
        user_topics = users.astype(np.int64) * edge_topics.shape[1] + edge_topics.indices
        _, group, group_sizes = np.unique(user_topics, return_inverse=True, return_counts=True)
        reversed_mass = 1.0 / group_sizes[group] ** 2
        diversity = self.diversity[users]
        chances = diversity * reversed_mass / np.bincount(users, reversed_mass)[users]
        chances += (1 - diversity) / np.bincount(users)[users]
        return np.bincount(edges, chances)
