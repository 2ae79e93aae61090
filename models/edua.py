"""EDUA's settings, and the trained model as it is served. Serving needs no torch.

Liang et al., "Enhancing Domain-Level and User-Level Adaptivity in Diversified Recommendation", SIGIR 2021.
"""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from slatewise.features.compiled import Array, step
from slatewise.features.config import Config
from slatewise.models.edua_attention import attend


class EduaConfig(Config):
    """The size of EDUA, and how it is trained."""

    dimensions: int = Field(32, ge=2, le=512)
    """The length of a user's or an item's vector in each branch."""
    aspects: int = Field(20, ge=2, le=256)
    """How many principal components of the topic counts the diversity relation uses."""
    margin: float = Field(4.0, ge=0, le=100)
    """How much nearer than a negative a consumed item should be."""
    softness: float = Field(0.4, ge=0, le=100)
    """The temperature of a soft maximum over the negatives' hinges, which are taken on the sum of both
    directions' distances. 0 is the paper's loss: the sum of each direction's hinges."""
    negatives: int = Field(256, ge=1, le=16_384)
    """How many negatives a batch shares."""
    neighbours: int = Field(8, ge=1, le=1_024)
    """How many of a user's items, or of an item's users, attention sees in a training step."""
    fold_in_share: float = Field(0.5, ge=0, le=1)
    """How often training treats a user as unseen, so that folding in from a history alone works well."""
    epochs: int = Field(6, ge=1, le=10_000)
    """Passes over the interactions."""
    max_steps: int = Field(2_000, ge=1, le=10_000_000)
    """Training ends after this many batches, however many epochs that is."""
    batch_size: int = Field(1_024, ge=1, le=65_536)
    """Interactions in a batch. Small data gets fewer, and a very large catalogue more."""
    learning_rate: float = Field(0.02, gt=0, le=1)
    """Adam's first step size. It falls linearly to 0."""
    adaptive_branch: bool = True
    """False trains the conventional branch alone."""
    two_way: bool = True
    """False drops the translation from item to user."""
    diversity_relation: bool = True
    """False drops the Gaussian diversity relation from both translations."""


class Edua(NamedTuple):
    """A trained model. An item's score is its row of `item_points` times the user's query.

    That is minus the sum of the training distances, but for a term that is the same for all items.
    """

    user_offsets: Array
    """float32[branches, users, dimensions]: p less the mean q of the user's items. Zero if they had none."""
    item_vectors: Array
    """float32[branches, items, dimensions]: q."""
    attention: Array
    """float32[dimensions, dimensions]: W_a."""
    aspect_means: Array
    """float32[aspects, dimensions]: T_mu."""
    item_aspects: Array
    """float32[items, aspects]: what each item adds to the principal components of a user's topic counts."""
    aspect_centre: Array
    """float32[aspects]: the mean user's components."""
    item_points: Array
    """float32[items, 2 * branches * dimensions + 1]: each branch's q and q + h_v + h'_v, then minus half
    their squared length."""

    def queries(self, starts: Array, items: Array, users: Array) -> Array:
        """float32[n, width]: each branch's p + h_u + h'_u and p, then 1.

        starts: int64[n + 1], into the live histories `items` (int32[...]). users: int32[n], or -1 to fold in.
        """
        branches, _, dimensions = self.item_vectors.shape
        components = np.tile(-self.aspect_centre, (len(users), 1))
        _add_rows(self.item_aspects, starts, items, components)
        relation = _transform(scale_to_unit(components), self.aspect_means)
        lengths = np.maximum(starts[1:] - starts[:-1], 1).astype(np.float32)[:, None]
        known = np.flatnonzero(users >= 0)
        weights = np.empty(len(items), np.float32)
        queries = np.ones((len(users), self.item_points.shape[1]), np.float32)
        halves = queries[:, :-1].reshape(len(users), branches, 2, dimensions)
        for branch, table in enumerate(self.item_vectors):
            own = np.zeros((len(users), dimensions), np.float32)
            _add_rows(table, starts, items, own)
            own /= lengths
            own[known] += self.user_offsets[branch, users[known]]
            translated = own + relation
            attend(_transform(own, self.attention), table, starts, items, weights, translated)
            halves[:, branch, 0], halves[:, branch, 1] = translated, own
        return queries


def scale_to_unit(components: Array) -> Array:
    """float32[n, aspects]: each row of `components` moved and stretched to run from 0 to 1."""
    shifted = components - components.min(axis=1, keepdims=True)
    scaled: Array = shifted / np.maximum(shifted.max(axis=1, keepdims=True), np.float32(1e-6))
    return scaled


def _transform(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix`, rounded alike whatever the number of rows, which BLAS does not promise."""
    product = np.zeros((len(rows), matrix.shape[1]), np.float32)
    _add_product(rows, matrix, product)
    return product


@step
def _add_product(rows: Array, matrix: Array, product: Array) -> None:
    for row in range(len(rows)):
        for k in range(len(matrix)):
            factor = rows[row, k]
            for d in range(matrix.shape[1]):
                product[row, d] += factor * matrix[k, d]


@step
def _add_rows(table: Array, starts: Array, members: Array, totals: Array) -> None:
    for row in range(len(totals)):
        for at in range(starts[row], starts[row + 1]):
            member = members[at]
            for d in range(table.shape[1]):
                totals[row, d] += table[member, d]
