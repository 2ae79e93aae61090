import numpy as np
import pytest
import torch
from scipy import stats

from slatewise.models.diversity import skewness
from slatewise.models.edua import EduaConfig
from slatewise.models.edua_graph import EduaGraph, Neighbourhoods
from slatewise.models.edua_network import OFFSET_WEIGHT, EduaNetwork
from slatewise.models.edua_training import EduaTrainer, consistency, ranking_loss
from slatewise.models.interactions import Interactions

SMALL = {"dimensions": 8, "aspects": 3, "negatives": 16, "epochs": 2}


def ragged(rows):
    return np.cumsum([0, *map(len, rows)]), np.array([value for row in rows for value in row], np.int32)


def interactions_of(histories, topics, times_ms=None):
    return Interactions(*ragged(histories), times_ms, *ragged(topics))


def random_interactions():
    rng = np.random.default_rng(0)
    histories = [rng.choice(40, rng.integers(1, 12), replace=False) for _ in range(30)]
    return interactions_of(histories, [rng.choice(6, rng.integers(3), replace=False) for _ in range(40)])


def test_diversity_is_distinct_topics_over_distinct_items():
    graph = EduaGraph(interactions_of([[0, 1, 1, 2], [3], []], [[0], [0], [1], [0, 1, 2]]))
    assert graph.diversity == pytest.approx([2 / 3, 1, 0])


def test_the_conventional_sampler_is_uniform_over_distinct_pairs():
    graph = EduaGraph(interactions_of([[0, 0, 0, 1, 2], [2]], [[0], [0], [1]]))
    counts = np.bincount(graph.sample_conventional(40_000, np.random.default_rng(0)))
    assert counts / 40_000 == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize(
    "topics", [[[0], [0], [0], [0], [0], [1], [1], [2]], [[0], [0, 1], [0], [0, 2], [0], [1], [], []]]
)
def test_the_adaptive_sampler_follows_the_formula(topics):
    graph = EduaGraph(interactions_of([[0, 7], range(8), [5]], topics))
    groups = [[item for item in range(8) if topic in (topics[item] or [3])] for topic in range(4)]
    groups = [group for group in groups if group]
    sizes, diversity = np.array([len(group) for group in groups]), 3 / 8
    topic_chances = diversity * (1 / sizes) / (1 / sizes).sum() + (1 - diversity) * sizes / sizes.sum()
    expected = np.zeros(8)
    for group, chance in zip(groups, topic_chances, strict=True):
        expected[group] += chance / len(group)

    edges = graph.sample_adaptive(np.full(200_000, 1), np.random.default_rng(0))
    assert (graph.edge_users[edges] == 1).all()
    assert np.bincount(graph.items_of.members[edges]) / len(edges) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(("focused", "broad", "skewed"), [(5, 5, False), (9, 1, True), (1, 9, True)])
def test_skewness_decides_which_branch_the_schedule_favours(focused, broad, skewed):
    graph = EduaGraph(interactions_of([[0, 1]] * focused + [[0, 2]] * broad, [[0], [0], [1]]))
    assert skewness(graph.diversity) == pytest.approx(stats.skew(graph.diversity))
    assert graph.skewed == skewed
    alpha = np.array([0.5, 1.0]) * 0.4
    assert graph.conventional_weights(np.array([0, 9]), 0.4) == pytest.approx(1 - alpha if skewed else alpha)


@pytest.mark.parametrize("skewed", [False, True])
def test_the_schedule_weighs_the_branches_losses(skewed):
    trainer = EduaTrainer(random_interactions(), EduaConfig(**SMALL), seed=0)
    trainer.graph.skewed = skewed
    trainer.loss(64, progress=0.0).backward()
    conventional, adaptive = (table.grad.norm() for table in trainer.network.item_vectors)
    favoured, idle = (conventional, adaptive) if skewed else (adaptive, conventional)
    assert favoured > 20 * idle > 0  # Only the consistency loss reaches the idle branch.


def test_a_window_wraps_round_and_leaves_the_target_out():
    lists = Neighbourhoods(*ragged([[1, 2, 3, 4], [], [5, 6]]))
    windows = lists.windows(np.array([0, 1, 2]), np.array([3, 0, 0]), 3, np.array([1, -1, -1]))
    assert (windows.starts.tolist(), windows.members.tolist()) == ([0, 2, 2, 4], [4, 2, 5, 6])


def test_attention_and_its_gradients_match_plain_torch():
    config = EduaConfig(**SMALL, diversity_relation=False)
    network = EduaNetwork(3, 5, config, torch.Generator().manual_seed(0)).eval()
    for parameter in network.parameters():
        parameter.data.normal_(generator=network.generator)
    rows = [[0, 2, 4], [], [2]]
    users, items = network.user_vectors[0], network.item_vectors[0]
    fused = network.users(0, np.arange(3), Neighbourhoods(*ragged(rows)), None).translation
    keys = [items[row].sum(0) / max(len(row), 1) + OFFSET_WEIGHT * users[u] for u, row in enumerate(rows)]
    plain = torch.stack(
        [(items[row] @ (keys[u] @ network.attention)).softmax(0) @ items[row] for u, row in enumerate(rows)]
    )
    torch.testing.assert_close(fused, plain)
    gradients = [torch.autograd.grad(pooled.sin().sum(), (users, items)) for pooled in (fused, plain)]
    torch.testing.assert_close(*gradients)


def test_the_diversity_relation_is_noisy_only_in_training():
    network = EduaNetwork(1, 1, EduaConfig(**SMALL), torch.Generator().manual_seed(0))
    aspects = np.ones((20_000, 3), np.float32)
    inputs = (0, np.zeros(20_000, int), Neighbourhoods(*ragged([[]] * 20_000)), aspects)
    spread = network.aspect_spreads.sum(dim=0).abs()
    torch.testing.assert_close(network.items(*inputs).translation.std(dim=0), spread, rtol=0.03, atol=0)
    assert network.eval().items(*inputs).translation.std(dim=0).max() == 0


def test_the_losses_match_their_formulas():
    generator = torch.Generator().manual_seed(0)
    directions = [tuple(torch.randn(n, 4, generator=generator) for n in (5, 5, 7)) for _ in range(2)]
    gaps = torch.stack(
        [(u - v).square().sum(1, keepdim=True) - torch.cdist(u, others) ** 2 for u, v, others in directions]
    )
    penalty = torch.zeros(5, 7)
    penalty[:, 0] = -1e4
    gaps = gaps[:, :, 1:]
    torch.testing.assert_close(ranking_loss(directions, penalty, 1, 0), (gaps + 1).relu().sum(dim=(0, 2)))
    hardest = (gaps.sum(dim=0) + 1).relu().amax(dim=1)
    torch.testing.assert_close(ranking_loss(directions, penalty, 1, 0.01), hardest, atol=0.02, rtol=0)

    first, second, _ = directions[0]
    divergence = stats.entropy(first.softmax(1), second.softmax(1), axis=1).mean()
    assert consistency(first, second).item() == pytest.approx(divergence, rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"softness": 0}, {"adaptive_branch": False}, {"two_way": False}, {"diversity_relation": False}]
)
def test_served_scores_equal_the_training_distances(settings):
    data = random_interactions()
    trainer = EduaTrainer(data, EduaConfig(**SMALL, **settings, learning_rate=0.2), seed=0)
    trainer.fit()
    distances = sum(
        (user_ends[:, None] - item_ends).square().sum(dim=2).numpy()
        for branch in range(trainer.network.branches)
        for user_ends, item_ends in trainer.network.directions(*trainer.all_points(branch))
    )
    model = trainer.export()
    served = model.queries(data.user_starts, data.items, np.arange(30, dtype=np.int32)) @ model.item_points.T
    assert np.ptp(distances, axis=1).min() > 0.1
    assert np.ptp(2 * served + distances, axis=1).max() < 1e-4


def test_an_unseen_user_starts_from_the_mean_of_their_items():
    data = interactions_of([[0, 1], []], [[0], [1], [1]])
    model = EduaTrainer(data, EduaConfig(**SMALL), seed=0).export()
    queries = model.queries(*ragged([[1, 2]] * 3), np.array([-1, 1, 0], np.int32))
    mean = model.item_vectors[0, 1:].mean(axis=0)
    np.testing.assert_allclose(queries[:, 8:16], [mean, mean, mean + model.user_offsets[0, 0]], atol=1e-7)
