"""Training EDUA (Liang et al., SIGIR 2021), and turning the network into the model that is served."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from slatewise.features.compiled import Array
from slatewise.models.edua import Edua, EduaConfig, scale_to_unit
from slatewise.models.edua_graph import EduaGraph
from slatewise.models.edua_network import OFFSET_WEIGHT, EduaNetwork, Points
from slatewise.models.interactions import Interactions, most_popular

MAX_TOPICS = 512
"""Aspects come from this many of the most consumed topics, which bounds the covariance matrix."""
MIN_STEPS_PER_EPOCH = 8
"""Small data gets smaller batches, or it would see too few updates."""
MAX_VECTORS_PER_EXAMPLE = 32
"""Each step updates every vector, so a large catalogue gets larger batches to pay for that."""


class EduaTrainer:
    """Holds a network between calls of `fit`, so that it can go on to learn from more interactions."""

    def __init__(self, interactions: Interactions, config: EduaConfig, seed: int) -> None:
        self.config = config
        self.rng = np.random.default_rng(seed)
        generator = torch.Generator().manual_seed(seed)
        self.network = EduaNetwork(interactions.n_users, interactions.n_items, config, generator)
        self.item_components, self.centre = _principal_components(interactions, config.aspects)
        self.use(interactions)

    def use(self, interactions: Interactions) -> None:
        """Train on these interactions from now on. They must number the same users and items."""
        self.graph = EduaGraph(interactions)
        user_components = self.graph.consumed @ self.item_components - self.centre
        self.user_aspects = scale_to_unit(user_components)
        self.item_aspects = scale_to_unit(self.graph.consumed.T @ user_components)

    def fit(self, remaining: float = 1.0) -> None:
        """Run the schedule, or only the last share `remaining` of it."""
        edges = len(self.graph.edge_users)
        if not edges:
            return
        batch_size = max(self.config.batch_size, sum(self.graph.consumed.shape) // MAX_VECTORS_PER_EXAMPLE)
        batch_size = min(batch_size, math.ceil(edges / MIN_STEPS_PER_EPOCH))
        steps = min(self.config.epochs * math.ceil(edges / batch_size), self.config.max_steps)
        optimiser = torch.optim.Adam(self.network.parameters(), fused=True)
        self.network.train()
        for done in range(int(steps * (1 - remaining)), steps):
            optimiser.param_groups[0]["lr"] = self.config.learning_rate * (1 - done / steps)
            optimiser.zero_grad()
            self.loss(batch_size, (done + 1) / steps).backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            self.network.clip()

    def loss(self, batch_size: int, progress: float) -> Tensor:
        """The loss of a fresh batch, at `progress` (epoch / epochs) through the schedule."""
        graph = self.graph
        edges = graph.sample_conventional(batch_size, self.rng)
        users = graph.edge_users[edges]
        negatives = self.rng.integers(graph.consumed.shape[1], size=self.config.negatives, dtype=np.int32)
        # Added to a negative's hinge, this switches it off for the users who consumed it.
        penalty = torch.from_numpy((graph.consumed[users][:, negatives] * np.float32(-1e4)).toarray())

        conventional, translations = self._branch_loss(0, edges, negatives, penalty)
        if not self.config.adaptive_branch:
            return conventional.mean()
        adaptive_edges = graph.sample_adaptive(users, self.rng)
        adaptive, adaptive_translations = self._branch_loss(1, adaptive_edges, negatives, penalty)
        weights = torch.from_numpy(graph.conventional_weights(users, progress)).float()
        loss = (weights * conventional + (1 - weights) * adaptive).mean()
        for pair in zip(translations, adaptive_translations, strict=True):
            loss = loss + consistency(*pair)
        return loss

    @torch.no_grad()
    def all_points(self, branch: int) -> tuple[Points, Points]:
        """Every user and every item, with full neighbourhoods and no noise."""
        self.network.eval()
        users, items = (np.arange(count) for count in self.graph.consumed.shape)
        return (
            self.network.users(branch, users, self.graph.items_of, self.user_aspects),
            self.network.items(branch, items, self.graph.users_of, self.item_aspects),
        )

    @torch.no_grad()
    def export(self) -> Edua:
        """The model as it stands, sharing no memory with the network."""
        network = self.network
        ends = []
        for branch in range(network.branches):
            _, items = self.all_points(branch)
            ends += [items.own, items.translated if self.config.two_way else torch.zeros_like(items.own)]
        points = torch.cat(ends, dim=1)
        has_edges = torch.from_numpy(np.diff(self.graph.items_of.starts) > 0)
        return Edua(
            user_offsets=(OFFSET_WEIGHT * torch.stack(list(network.user_vectors)) * has_edges[:, None]).numpy(),
            item_vectors=torch.stack(list(network.item_vectors)).numpy(),
            attention=network.attention.numpy(),
            aspect_means=network.aspect_means.numpy(),
            item_aspects=self.item_components,
            aspect_centre=self.centre,
            item_points=torch.cat([points, -0.5 * points.square().sum(dim=1, keepdim=True)], dim=1).numpy(),
        )

    def _branch_loss(self, branch: int, edges: Array, negatives: Array, penalty: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each edge's loss, and the translations of the users and negatives, which both branches see."""
        users, items = self._sample_points(branch, edges, negatives)
        consumed, others = items.split(len(edges))
        positive, negative = self.network.directions(users, consumed), self.network.directions(users, others)
        ends = [(user, item, other) for (user, item), (_, other) in zip(positive, negative, strict=True)]
        loss = ranking_loss(ends, penalty, self.config.margin, self.config.softness)
        return loss, [users.translation, others.translation][: 1 + self.config.two_way]

    def _sample_points(self, branch: int, edges: Array, negatives: Array) -> tuple[Points, Points]:
        """The edges' users, and their items followed by the negatives.

        Each end of an edge is left out of the other's neighbourhood, as a candidate is when serving.
        """
        graph, size = self.graph, self.config.neighbours
        users, consumed = graph.edge_users[edges], graph.items_of.members[edges]
        items = np.concatenate([consumed, negatives])
        firsts = self.rng.integers(len(graph.edge_users), size=len(items))
        left_out = np.concatenate([users, np.full(len(negatives), -1)])
        their_users = graph.users_of.windows(items, firsts, size, left_out)
        if graph.ordered:
            # What was watched around the same time says most about an item.
            firsts = edges - graph.items_of.starts[users] - self.rng.integers(size, size=len(edges))
        their_items = graph.items_of.windows(users, firsts[: len(edges)], size, consumed)
        return (
            self.network.users(branch, users, their_items, self.user_aspects[users]),
            self.network.items(branch, items, their_users, self.item_aspects[items]),
        )


def ranking_loss(
    directions: list[tuple[Tensor, Tensor, Tensor]], penalty: Tensor, margin: float, softness: float
) -> Tensor:
    """[n]: how far each user's negatives come within `margin` of the consumed item.

    Each direction has the users' ends ([n, width]), the consumed items' ([n, width]) and the negatives'
    ([negatives, width]). penalty: [n, negatives].
    """

    def nearness(users: Tensor, consumed: Tensor, others: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        # Minus the distances, expanded into a matrix product. The user's own length cancels, so is left out.
        own = ((2 * users - consumed) * consumed).sum(dim=1, keepdim=True) - margin
        lengths = others.square().sum(dim=1)
        return scale * own, torch.addmm(penalty - lengths, users, others.T, beta=scale, alpha=2 * scale)

    if not softness:
        pairs = [nearness(*ends, 1) for ends in directions]
        return torch.stack([(others - own).relu().sum(dim=1) for own, others in pairs]).sum(dim=0)
    users, consumed, others = (torch.cat(ends, dim=1) for ends in zip(*directions, strict=True))
    logits = torch.cat(nearness(users, consumed, others, 1 / softness), dim=1)
    return softness * functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long), reduction="none")


def consistency(first: Tensor, second: Tensor) -> Tensor:
    """The mean KL divergence between the softmaxes of two branches' translations ([n, dimensions])."""
    first, second = first.log_softmax(dim=1), second.log_softmax(dim=1)
    return functional.kl_div(second, first, reduction="batchmean", log_target=True)


def _principal_components(interactions: Interactions, aspects: int) -> tuple[Array, Array]:
    """PCA of the users' topic counts: each item's part (float32[items, aspects]) and the users' mean."""
    item_topics = interactions.item_topics()
    counts = interactions.user_items() @ item_topics
    topics = most_popular(counts.sum(axis=0), MAX_TOPICS)
    counts = counts[:, topics].astype(np.float64)
    users = max(interactions.n_users, 1)
    mean = counts.sum(axis=0) / users
    _, vectors = np.linalg.eigh((counts.T @ counts).toarray() / users - np.outer(mean, mean))
    axes = np.zeros((len(topics), aspects), np.float32)
    axes[:, : len(topics)] = vectors[:, ::-1][:, :aspects]
    return item_topics[:, topics] @ axes, (mean @ axes).astype(np.float32)
