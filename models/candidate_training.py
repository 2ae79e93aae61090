"""Training the blend: its ranker learns on interactions that its signals have not seen."""

from dataclasses import replace

import numpy as np
import torch

from slatewise.features.compiled import Array
from slatewise.models import candidate_shortlist as layout
from slatewise.models.candidate_ranker import Ranker
from slatewise.models.candidate_shortlist import Shortlister, Shortlists
from slatewise.models.candidate_signals import HISTORY
from slatewise.models.interactions import Interactions, indicator, spans

_HELD_OUT_SHARE = 0.1
_NEXT_WATCHES = 5
_MAX_EXAMPLES = 6_000
_HIDDEN_UNITS = 8
_BATCH_SIZE = 64
_EPOCHS = 10
_LEARNING_RATE = 0.03
# Both penalties are divided by the number of examples, so they matter only while those are few.
_PULL_TO_PRIOR = 1.0
_HIDDEN_DECAY = 5.0


def hold_out(interactions: Interactions, rng: np.random.Generator) -> tuple[Interactions, Array]:
    """The interactions, shuffled within each user if unordered, and a mask (bool[edges]) of the last ones."""
    edges = len(interactions.items)
    times = interactions.times_ms
    if times is None:
        times = rng.random(edges)
        order = np.lexsort((times, interactions.edge_users()))
        interactions, times = replace(interactions, items=interactions.items[order]), times[order]
    held_out = np.zeros(edges, bool)
    held_out[np.argsort(times, kind="stable")[edges - int(_HELD_OUT_SHARE * edges) :]] = True
    return interactions, held_out


def make_examples(
    interactions: Interactions, held_out: Array, shortlister: Shortlister, width: int, rng: np.random.Generator
) -> tuple[Shortlists, Array]:
    """Shortlists from the histories before held-out edges, and which entries came next (bool[n, width])."""
    edge_users, user_starts = interactions.edge_users(), interactions.user_starts
    edges = np.flatnonzero(held_out & (np.arange(len(held_out)) > user_starts[edge_users]))
    if len(edges) > _MAX_EXAMPLES:
        # A few heavy users would otherwise supply most examples.
        chances = np.bincount(edge_users[edges])[edge_users[edges]] ** -0.5
        edges = rng.choice(edges, _MAX_EXAMPLES, replace=False, p=chances / chances.sum())
    users, items = edge_users[edges], interactions.items.astype(np.int32)
    histories = spans(items, np.maximum(user_starts[users], edges - HISTORY), edges)
    shortlists = shortlister.shortlist(*histories, users, width, exclude=True)

    upcoming = spans(items, edges, np.minimum(user_starts[users + 1], edges + _NEXT_WATCHES))
    labels = np.zeros(shortlists.items.shape, bool)
    if len(edges):
        is_next = indicator(*upcoming, interactions.n_items)[np.arange(len(edges))[:, None], shortlists.items]
        labels = (is_next.toarray() > 0) & (np.arange(width) < shortlists.sizes[:, None])
    useful = labels.any(axis=1)
    return Shortlists(*(array[useful] for array in shortlists)), labels[useful]


def prior_weights() -> Array:
    """float32[FEATURES]: the linear weights to start from, and to stay near while examples are few."""
    weights = np.zeros(layout.FEATURES, np.float32)
    weights[layout.LINKS : layout.POPULARITY] = 1.0
    weights[layout.POPULARITY : layout.TOPICS] = (0.3, 0.2, 0.0)
    weights[layout.TOPICS : layout.EDUA] = 0.2
    weights[layout.EDUA] = 0.3
    return weights


def fit_ranker(shortlists: Shortlists, labels: Array, rng: np.random.Generator) -> Ranker:
    """Minimise the cross-entropy of a softmax over each shortlist. labels: bool[n, width]."""
    features = torch.from_numpy(shortlists.features)
    targets = torch.from_numpy(labels / labels.sum(axis=1, keepdims=True)).float()
    padding = torch.from_numpy(np.arange(labels.shape[1]) >= shortlists.sizes[:, None])
    # Centred inputs let each hidden unit start with its bend inside the data.
    centre = features.sum(dim=(0, 2)) / max(shortlists.sizes.sum(), 1)
    features = features - centre[:, None]

    prior = torch.from_numpy(prior_weights())
    linear = prior.clone()
    hidden = torch.from_numpy(rng.normal(0, 0.5, (_HIDDEN_UNITS, layout.FEATURES))).float()
    bias, output = torch.zeros(_HIDDEN_UNITS), torch.zeros(_HIDDEN_UNITS)
    optimiser = torch.optim.Adam([p.requires_grad_() for p in (linear, hidden, bias, output)], fused=True)
    steps = _EPOCHS * len(labels) // _BATCH_SIZE
    for done in range(steps):
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - done / steps)
        rows = torch.from_numpy(rng.integers(len(labels), size=_BATCH_SIZE))
        batch = features[rows].transpose(0, 1).flatten(1)
        logits = linear @ batch + output @ torch.addmm(bias[:, None], hidden, batch).relu()
        logits = logits.view(_BATCH_SIZE, -1).masked_fill(padding[rows], -1e4)
        drift = _PULL_TO_PRIOR * (linear - prior).square().sum()
        drift = drift + _HIDDEN_DECAY * (hidden.square().sum() + output.square().sum())
        loss = torch.nn.functional.cross_entropy(logits, targets[rows]) + drift / len(labels)
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
    return Ranker(*(part.detach().numpy() for part in (linear, hidden, bias - hidden @ centre, output)))
