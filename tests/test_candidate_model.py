from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, save

from slatewise.models.candidate_model import CandidateModel, CandidateModelConfig, train_candidate_model
from slatewise.models.ease import Ease
from slatewise.models.edua import EduaConfig
from slatewise.models.retrieval_selection import write_best
from tests.test_edua import interactions_of, ragged

ITEMS, GROUP = 1_200, 60
EDUA = EduaConfig(dimensions=8, negatives=64, epochs=10)
CONFIGS = {
    "blend": CandidateModelConfig(edua=EDUA),
    "exact": CandidateModelConfig(edua=EDUA, kind="edua"),
    "indexed": CandidateModelConfig(edua=EDUA, kind="edua", index_from_items=1_000),
}


@pytest.fixture(scope="module")
def data():
    """Each user walks forward through one group of items. Later users keep to the last group."""
    rng = np.random.default_rng(0)
    groups = [*rng.integers(ITEMS // GROUP, size=560), *[ITEMS // GROUP - 1] * 40]
    histories = [GROUP * group + (rng.integers(GROUP) + np.arange(12)) % GROUP for group in groups]
    times_ms = (np.arange(600)[:, None] + 20 * np.arange(12)).ravel()
    return interactions_of(histories, [[item // GROUP % 7] for item in range(ITEMS)], times_ms)


@pytest.fixture(scope="module")
def models(data):
    return {name: train_candidate_model(data, config) for name, config in CONFIGS.items()}


@pytest.fixture(params=CONFIGS)
def model(request, models):
    return models[request.param]


def retrieve(model, histories, count=10, users=None, **options):
    users = np.full(len(histories), -1, np.int32) if users is None else np.array(users, np.int32)
    return model.retrieve(*ragged(histories), users, count, **options)


def mixed_histories():
    rng = np.random.default_rng(1)
    return [rng.integers(ITEMS, size=rng.choice([0, 1, 5, 70, 250])) for _ in range(150)]


def assert_same(first, second):
    for left, right in zip(first, second, strict=True):
        np.testing.assert_array_equal(left, right)


def test_results_are_distinct_unwatched_and_best_first(model):
    histories = mixed_histories()
    items, scores = retrieve(model, histories, 50)
    assert (items.dtype, scores.dtype) == (np.int32, np.float32)
    assert (scores[:, 0] == 1).all()
    assert (scores > 0).all()
    assert (np.diff(scores) <= 0).all()
    for row, history in zip(items, histories, strict=True):
        assert len(set(row) - set(history)) == 50


def test_known_and_unseen_users_get_items_of_their_group(model, data):
    for users in (np.arange(600), np.full(600, -1)):
        items, _ = model.retrieve(data.user_starts, data.items, users, 10)
        assert np.mean(items // GROUP == data.items[::12, None] // GROUP) > 0.7


def test_the_newest_watch_moves_the_result(model, data):
    history = list(data.items[:12])
    items, scores = retrieve(model, [history, [*history, (history[0] + 600) % ITEMS]], users=[0, 0])
    assert not np.array_equal(scores[0], scores[1])
    assert (items >= 0).all()


def test_the_blend_follows_the_order_of_watches(models):
    items, _ = retrieve(models["blend"], [[10, 11, 12, 130, 131, 132], [130, 131, 132, 10, 11, 12]], 1)
    assert items[0, 0] in range(133, 138)
    assert items[1, 0] in range(13, 18)


def test_an_empty_history_gets_what_is_recently_popular(model):
    items, _ = retrieve(model, [[], []], users=[-1, 0])
    assert (items >= ITEMS - GROUP).all()


def test_watched_items_can_be_kept(model):
    items, _ = retrieve(model, [range(20)], 40, exclude_history=False)
    assert np.isin(np.arange(20), items).mean() > 0.5


def test_a_row_does_not_depend_on_its_batch(model):
    histories, users = mixed_histories(), np.arange(150) - 1
    alone = [retrieve(model, [history], 60, [user]) for history, user in zip(histories, users, strict=True)]
    assert_same(retrieve(model, histories, 60, users), map(np.vstack, zip(*alone, strict=True)))


def test_threads_can_share_a_model(model):
    histories = mixed_histories()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: retrieve(model, histories), range(6)):
            assert_same(result, retrieve(model, histories))


def test_exact_search_agrees_with_scoring_everything(models, data):
    model, users = models["exact"], np.arange(600, dtype=np.int32)
    scores = model._edua.queries(data.user_starts, data.items, users) @ model._edua.item_points.T
    scores[data.edge_users(), data.items] = -np.inf
    items, _ = model.retrieve(data.user_starts, data.items, users, 20)
    np.testing.assert_allclose(np.take_along_axis(scores, items, 1), -np.sort(-scores)[:, :20], atol=1e-5)


def test_the_index_finds_nearly_all_of_the_exact_top_100(models, data):
    found, best = (
        models[name].retrieve(data.user_starts, data.items, np.arange(600), 100)[0] for name in ("indexed", "exact")
    )
    assert "index" in models["indexed"].tensors()
    assert np.mean([np.isin(*pair).mean() for pair in zip(best, found, strict=True)]) >= 0.95


def test_a_saved_model_answers_the_same(model):
    loaded = CandidateModel.from_tensors(load(save(model.tensors())))
    assert_same(retrieve(loaded, mixed_histories()), retrieve(model, mixed_histories()))


def test_training_repeats_with_its_seed(models, data):
    assert save(train_candidate_model(data, CONFIGS["blend"]).tensors()) == save(models["blend"].tensors())


def test_a_missing_or_misshapen_tensor_is_refused(model):
    tensors = model.tensors()
    for name, array in tensors.items():
        without = {other: tensor for other, tensor in tensors.items() if other != name}
        for broken in (without, without | {name: array[:-1]}, without | {name: array.astype(np.float16)}):
            with pytest.raises(ValueError, match=r"tensor|index"):
                CandidateModel.from_tensors(broken)


@pytest.mark.parametrize(
    ("name", "value"), [("signals.link_items", ITEMS), ("signals.link_starts", -1), ("ranker.linear", np.nan)]
)
def test_a_tensor_with_an_impossible_value_is_refused(models, name, value):
    tensors = models["blend"].tensors()
    tensors[name] = tensors[name].copy()
    tensors[name][3] = value
    with pytest.raises(ValueError, match=name):
        CandidateModel.from_tensors(tensors)


@pytest.mark.parametrize(("history", "user"), [([ITEMS], -1), ([-1], -1), ([0], 600)])
def test_numbers_outside_the_model_are_refused(models, history, user):
    with pytest.raises(ValueError, match="must be"):
        retrieve(models["blend"], [history], users=[user])


@pytest.mark.parametrize("kind", ["blend", "exact"])
@pytest.mark.parametrize("histories", [[], [[]], [[0]], [[0, 0, 1], [], [1, 2]]])
def test_tiny_data_trains_and_short_results_are_padded(kind, histories):
    model = train_candidate_model(interactions_of(histories, [[], [], []]), CONFIGS[kind])
    model = CandidateModel.from_tensors(model.tensors())
    items, scores = retrieve(model, [[0], [0, 1, 2], []], 5)
    assert set(items[0]) <= {-1, 1, 2}
    assert (items[1] == -1).all()
    assert (items[:, 3:] == -1).all()
    assert ((scores > 0) == (items >= 0)).all()
    assert retrieve(model, [], 5)[0].shape == (0, 5)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.floats(width=32, allow_nan=False) | st.just(1.0), max_size=80), st.integers(1, 20))
def test_selection_equals_a_stable_sort(values, count):
    scores, best = np.array(values, np.float32), np.full(count, -1, np.int32)
    expected = np.argsort(-scores, kind="stable")[:count]
    write_best(np.arange(len(scores), dtype=np.int32), scores, len(scores), best, np.zeros(count, np.float32))
    assert best[best >= 0].tolist() == expected.tolist()


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    rng = np.random.default_rng(0)
    data = interactions_of([rng.integers(6, size=4) for _ in range(30)], [[]] * 6)
    consumed = data.user_items().toarray()
    others = consumed[:, 1:]
    weights = np.linalg.solve(others.T @ others + 5 * np.eye(5), others.T @ consumed[:, 0])
    scores = Ease.fit(data, l2=5).scores(data.user_starts, data.items)
    np.testing.assert_allclose(scores[:, 0], others @ weights, atol=1e-5)


def test_ease_keeps_the_most_popular_items_past_its_limit():
    ease = Ease.fit(interactions_of([[0, 1, 3], [1, 3], [2]], [[]] * 4), max_items=2)
    assert (ease.scores(*ragged([[0, 1]])) > 0).tolist() == [[False, False, False, True]]
