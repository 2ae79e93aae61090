"""EDUA's parameters and equations in torch (Liang et al., SIGIR 2021)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from slatewise.features.compiled import Array
from slatewise.models.edua import EduaConfig
from slatewise.models.edua_attention import attend, attend_backward
from slatewise.models.edua_graph import Neighbourhoods

OFFSET_WEIGHT = 0.3
"""p is the mean q of a user's items plus this much of their own vector. The paper's p is free, and with a
handful of items a user it memorises them."""
_FIRST_LENGTH = 0.03
_FIRST_NOISE = 0.5


class Points(NamedTuple):
    """Users or items in one branch."""

    own: Tensor
    """[n, dimensions]: p or q."""
    translation: Tensor
    """[n, dimensions]: the relevance relation h plus the diversity relation h'."""

    @property
    def translated(self) -> Tensor:
        return self.own + self.translation

    def split(self, count: int) -> tuple["Points", "Points"]:
        """The first `count` points, and the rest."""
        sizes = [count, len(self.own) - count]
        first, rest = zip(torch.split(self.own, sizes), torch.split(self.translation, sizes), strict=True)
        return Points(*first), Points(*rest)


class EduaNetwork(nn.Module):
    """The conventional branch, then the adaptive one. They share W_a, T_mu and T_sigma."""

    def __init__(self, n_users: int, n_items: int, config: EduaConfig, generator: torch.Generator) -> None:
        super().__init__()
        self.config = config
        self.generator = generator
        self.branches = 2 if config.adaptive_branch else 1
        spread = _FIRST_LENGTH / config.dimensions**0.5
        self.user_vectors = nn.ParameterList(self._random(n_users, spread) for _ in range(self.branches))
        self.item_vectors = nn.ParameterList(self._random(n_items, spread) for _ in range(self.branches))
        self._attention = self._random(config.dimensions, spread)
        self._aspect_means = self._random(config.aspects, 0.0)
        self._aspect_spreads = self._random(config.aspects, _FIRST_NOISE)

    # Adam moves each entry alike, and the entries of a shared matrix add up. Dividing slows them to match.
    @property
    def attention(self) -> Tensor:
        """W_a."""
        return self._attention / self.config.dimensions

    @property
    def aspect_means(self) -> Tensor:
        """T_mu."""
        return self._aspect_means / self.config.aspects

    @property
    def aspect_spreads(self) -> Tensor:
        """T_sigma."""
        return self._aspect_spreads / self.config.aspects

    def users(self, branch: int, users: Array, their_items: Neighbourhoods, aspects: Array) -> Points:
        """users: int[n]. aspects: float32[n, aspects], their w_u."""
        offsets = OFFSET_WEIGHT * self.user_vectors[branch].index_select(0, torch.from_numpy(users))
        if self.training:
            is_known = torch.rand(len(users), 1, generator=self.generator) >= self.config.fold_in_share
            offsets = offsets * is_known
        # Attention with a zero key is the mean.
        own = _attend(torch.zeros_like(offsets), self.item_vectors[branch], their_items) + offsets
        return self._translate(own, self.item_vectors[branch], their_items, aspects)

    def items(self, branch: int, items: Array, their_users: Neighbourhoods, aspects: Array) -> Points:
        """items: int[n]. aspects: float32[n, aspects], their w_v."""
        own = self.item_vectors[branch].index_select(0, torch.from_numpy(items))
        return self._translate(own, self.user_vectors[branch], their_users, aspects)

    def directions(self, users: Points, items: Points) -> list[tuple[Tensor, Tensor]]:
        """The users' and the items' ends of d(u, v), and of d(v, u) if translation is two-way."""
        forward = (users.translated, items.own)
        return [forward, (users.own, items.translated)] if self.config.two_way else [forward]

    @torch.no_grad()
    def clip(self) -> None:
        """Keep every vector in the unit ball. Otherwise growing would meet any margin."""
        for table in (*self.user_vectors, *self.item_vectors):
            table.div_(table.norm(dim=1, keepdim=True).clamp_(min=1))

    def _translate(self, own: Tensor, table: Tensor, neighbours: Neighbourhoods, aspects: Array) -> Points:
        translation = _attend(own @ self.attention, table, neighbours)
        if self.config.diversity_relation:
            weights = torch.from_numpy(aspects)
            translation = translation + weights @ self.aspect_means
            if self.training:
                noise = torch.randn(own.shape, generator=self.generator)
                translation = translation + noise * (weights @ self.aspect_spreads)
        return Points(own, translation)

    def _random(self, rows: int, spread: float) -> nn.Parameter:
        return nn.Parameter(spread * torch.randn(rows, self.config.dimensions, generator=self.generator))


def _attend(keys: Tensor, table: Tensor, neighbours: Neighbourhoods) -> Tensor:
    """[n, dimensions]: the sum over each key's neighbours in `table` of softmax(key . vector) * vector."""
    pooled: Tensor = _Attention.apply(keys, table, neighbours)  # type: ignore[no-untyped-call]
    return pooled


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: Tensor, table: Tensor, neighbours: Neighbourhoods) -> Tensor:
        weights = np.empty(len(neighbours.members), np.float32)
        pooled = np.zeros(keys.shape, np.float32)
        ctx.arrays = (keys.detach().numpy(), table.detach().numpy(), *neighbours, weights, pooled)
        attend(*ctx.arrays)
        return torch.from_numpy(pooled)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        key_gradient, table_gradient = (torch.zeros(array.shape) for array in ctx.arrays[:2])
        pooled_gradient = gradients[0].contiguous().numpy()
        arrays = (*ctx.arrays, pooled_gradient, key_gradient.numpy(), table_gradient.numpy())
        attend_backward(*arrays)
        return key_gradient, table_gradient, None
