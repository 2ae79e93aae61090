"""The kernel against a plain transcription of the formulas in docs/algorithms.md."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slatewise.models.dense import Family, diversify

seeds = st.integers(0, 2**32 - 1)


def relevance(scores, kind):
    if kind == "logit":
        return 1 / (1 + np.exp(-scores))
    if kind == "probability":
        return scores
    shifted = scores - min(scores.min(), 0)
    return np.ones(len(scores)) if scores.min() == scores.max() else shifted / shifted.max()


def transcription(scores, families, size, q=0.5, kind="relative", divide_by="everyone"):
    s = relevance(np.asarray(scores, float), kind)
    passing = np.minimum(q * s if kind == "relative" else s, 0.999)
    beliefs = []
    for family in families:
        mass = s @ family.alignment / s.sum() + 0.02
        has_baseline = family.baseline is not None and (divide_by == "everyone" or not family.wanes)
        beliefs.append(family.prior / (family.baseline if has_baseline else 1 if divide_by == "nothing" else mass))
    slate = []
    while len(slate) < min(size, len(s)):
        values = s.copy()
        for family, belief in zip(families, beliefs, strict=True):
            factors, valued = family.alignment @ belief, family.alignment.any(axis=1)
            if s[valued].sum() > 0:
                factors[~valued] = s[valued] @ factors[valued] / s[valued].sum()
                values *= factors ** (family.gamma / (1 + family.gamma))
        values[slate] = -1
        # The first of those that only rounding could tell apart.
        slate.append(int(np.argmax(values >= values.max() * (1 - 1e-12))))
        for family, belief in zip(families, beliefs, strict=True):
            if family.wanes:
                belief[family.alignment[slate[-1]] > 0] *= 1 - passing[slate[-1]]
    return slate


def random_families(rng, candidates):
    families = []
    for _ in range(rng.integers(0, 6)):
        intents, most, missing = rng.integers(1, 25), rng.choice([1, 1, 3]), rng.choice([0, 0, 0.3, 1])
        alignment = np.zeros((candidates, intents))
        for row in alignment:
            served = np.unique(rng.integers(intents, size=rng.integers(1, most + 1)))
            row[served] = (rng.random() >= missing) / len(served)
        baseline = rng.random(intents) + 0.01 if rng.random() < 0.4 else None
        prior = rng.dirichlet(np.ones(intents))
        families.append(Family(alignment, prior, rng.choice([0, 0.2, 1.5, 20]), baseline, rng.random() < 0.8))
    return families


@settings(max_examples=600)
@given(
    seeds,
    st.sampled_from(["relative", "logit", "probability"]),
    st.sampled_from(["everyone", "mass", "nothing"]),
    st.sampled_from([1, 2, 7, 40, 300]),
    st.integers(0, 60),
)
def test_the_kernel_follows_the_formulas(seed, kind, divide_by, candidates, size):
    rng = np.random.default_rng(seed)
    families, q = random_families(rng, candidates), rng.uniform(0.05, 0.95)
    scores = rng.random(candidates) if kind == "probability" else rng.normal(rng.choice([0, 5]), 1, candidates)
    if rng.random() < 0.5:
        scores = -np.sort(-scores)
    if rng.random() < 0.2:
        scores = scores.round(1) + 0.01
    expected = transcription(scores, families, size, q, kind, divide_by)
    assert diversify(scores, families, size, q, kind, divide_by).tolist() == expected


@given(seeds, st.lists(st.integers(-50, 50), min_size=1, max_size=60))
def test_gamma_zero_keeps_the_rankers_order(seed, scores):
    families = [Family(f.alignment, f.prior, 0) for f in random_families(np.random.default_rng(seed), len(scores))]
    assert diversify(scores, families, 60).tolist() == np.argsort(-np.array(scores), kind="stable").tolist()


@given(seeds, st.sampled_from([1e-300, 1e-6, 0.05, 3, 1e9, 1e307]))
def test_scaling_the_scores_changes_nothing(seed, scale):
    rng = np.random.default_rng(seed)
    families, scores = random_families(rng, 80), rng.normal(rng.choice([0, 4]), 1, 80)
    assert diversify(scores * scale, families, 20).tolist() == diversify(scores, families, 20).tolist()


@pytest.mark.parametrize("level", [0.9, 0.05, 1e-4])
@pytest.mark.parametrize("divide_by", ["mass", "nothing"])
def test_a_70_30_prior_gives_a_mixed_page(level, divide_by):
    intents = np.arange(100) % 2
    scores = level * np.linspace(1, 0.98, 100)
    page = intents[diversify(scores, [Family(np.eye(2)[intents], np.array([0.7, 0.3]), 1.5)], 10, divide_by=divide_by)]
    assert page[0] == 0
    assert page.sum() in (3, 4, 5)


def test_the_papers_form_gives_an_intent_its_turn_when_its_belief_leads():
    # Beliefs 0.8 and 0.2, each pass halving one: 0.8, 0.4, then 0.2 ties and the earlier candidate wins.
    family = Family(np.eye(2)[[0, 0, 0, 0, 1, 1]], np.array([0.8, 0.2]), 1)
    assert diversify([0.5] * 6, [family], 6, score_kind="probability", divide_by="nothing").tolist() == [
        0,
        1,
        2,
        4,
        3,
        5,
    ]


def test_an_item_with_no_metadata_is_neither_buried_nor_favoured():
    alignment = np.eye(5)[np.arange(21) % 5]
    alignment[3] = 0
    page = diversify(np.linspace(1, 0.5, 21), [Family(alignment, np.full(5, 0.2), 1.5)], 10).tolist()
    assert 2 <= page.index(3) <= 6


@pytest.mark.parametrize("scores", [[0, 0, 0], [-2, -2, -2], [7, 7, 7]])
def test_equal_scores_leave_the_choice_to_the_priors(scores):
    assert diversify(scores, [Family(np.eye(3), np.array([0.1, 0.6, 0.3]), 1)], 3).tolist() == [1, 2, 0]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_no_number_is_refused(bad):
    with pytest.raises(ValueError, match="finite"):
        diversify([1, bad], [], 2)
