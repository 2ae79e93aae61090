"""Fill a slate greedily, so that it serves each intent a viewer may have come with.

After Wang et al., "Beyond Item Dissimilarities: Diversifying by Intent in Recommender Systems" (KDD 2025),
extended to several intent families at once. docs/algorithms.md has the formulas. This is the only
selection loop: the engine calls `select`, and dense.py wraps it for plain arrays.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from slatewise.features.compiled import Array, kernel, step
from slatewise.features.intents import MAX_FAMILIES
from slatewise.models.slate_rules import RELAXATIONS, Limits, make_limits, mark_placed, relaxation_needed

ScoreKind = Literal["relative", "logit", "probability"]
SCORE_KINDS: tuple[ScoreKind, ...] = ("relative", "logit", "probability")
_RELATIVE, _LOGIT, _PROBABILITY = range(3)

Divisor = Literal["everyone", "mass", "nothing"]
DIVISORS: tuple[Divisor, ...] = ("everyone", "mass", "nothing")
_EVERYONE, _MASS, _NOTHING = range(3)

_MASS_SMOOTHING = 0.02
_MAX_PASS_PROBABILITY = 0.999
_LEAST_BELIEF = 1e-300  # keeps logarithms finite
_TAKEN = -np.inf
_LOG_OF_ZERO = -1e300  # above _TAKEN, so that candidates of no relevance still fill the page, in order

#: One candidate's alignment with one intent. `group` is the creator or topic that slate rules count.
ALIGNMENT = np.dtype([("share", "f8"), ("intent", "i4"), ("group", "i4"), ("family", "i4")], align=True)

POLICY = np.dtype(
    [
        ("gamma", "f8", MAX_FAMILIES),
        ("most", "i4", MAX_FAMILIES),  # items a group may have on the slate; 0 for any number
        ("spacing", "i4", MAX_FAMILIES),  # other items between two of one group
        # False for a family that says how likely an item is, and that passing an item over says nothing about.
        ("wanes", "u1", MAX_FAMILIES),
        ("satisfaction", "f8"),
        ("prior_power", "f8"),  # on each first belief
        ("score_kind", "i4"),
        ("families", "i4"),
        ("divide_by", "i4"),
        ("has_rules", "?"),
    ],
    align=True,
)


class Pool(NamedTuple):
    """One slate's candidates. Intents are numbered from 0 within the pool."""

    scores: Array  # f8[candidates]
    starts: Array  # i4[candidates + 1], into `alignments`
    alignments: Array  # ALIGNMENT[...]; a candidate's are adjacent within each family
    priors: Array  # f8[intents]
    baselines: Array  # f8[intents]: what to divide the prior by in place of its mass, or 0
    families: Array  # i4[intents]


class Scratch(NamedTuple):
    """Working arrays, reused from slate to slate."""

    relevance: Array  # f8[candidates]
    log_relevance: Array  # f8[candidates]
    bound: Array  # f8[candidates]: the value when last computed; values only fall
    terms: Array  # u4[candidates, families]: where in `gains` each family's term is
    blended: Array  # bool[candidates]: has several intents in some family
    gains: Array  # f8[intents + families + alignments]: g * log(factor)
    beliefs: Array  # f8[intents]
    mass: Array  # f8[intents]
    totals: Array  # f8[4, families]
    seen_beliefs: Array  # f8[alignments]: for chosen items, the belief at the moment of choice
    limits: Limits


_EXPONENT, _VALUED_RELEVANCE, _VALUED_COUNT, _MEAN_FACTOR = range(4)


@kernel
def make_scratch(candidates: int, alignments: int, intents: int, families: int) -> Scratch:
    return Scratch(
        np.empty(candidates),
        np.empty(candidates),
        np.empty(candidates),
        np.empty((candidates, families), np.uint32),
        np.empty(candidates, np.bool_),
        np.empty(intents + families + alignments),
        np.empty(intents),
        np.empty(intents),
        np.empty((4, families)),
        np.empty(alignments),
        make_limits(intents),
    )


@step
def _to_relevance(scores: Array, count: int, kind: int, relevance: Array) -> None:
    lowest, highest = np.inf, -np.inf
    for j in range(count):
        relevance[j] = 1.0 / (1.0 + math.exp(-scores[j])) if kind == _LOGIT else scores[j]
        lowest, highest = min(lowest, relevance[j]), max(highest, relevance[j])
    # Halved, so that the range of two huge scores cannot overflow.
    shift = min(lowest, 0.0) / 2
    for j in range(count):
        if kind != _RELATIVE:
            relevance[j] = max(relevance[j], 0.0)
        elif lowest == highest:
            relevance[j] = 1.0
        elif lowest < 0:
            relevance[j] = (relevance[j] / 2 - shift) / (highest / 2 - shift)
        else:
            relevance[j] /= highest


@step
def _prepare(pool: Pool, count: int, intents: int, policy: Array, strength: float, scratch: Scratch) -> bool:
    """Set the first beliefs and each candidate's terms. Returns whether any candidate lacks a family."""
    relevance, terms, gains, mass = scratch.relevance, scratch.terms, scratch.gains, scratch.mass
    totals, families = scratch.totals, policy["families"]
    _to_relevance(pool.scores, count, policy["score_kind"], relevance)
    for f in range(families):
        gamma = policy["gamma"][f] * (strength if policy["wanes"][f] else 1.0)
        totals[_EXPONENT, f] = gamma / (1.0 + gamma)
        totals[_VALUED_RELEVANCE, f] = totals[_VALUED_COUNT, f] = gains[intents + f] = 0.0
    for v in range(intents):
        mass[v] = 0.0

    total_relevance, valued, next_blend = 0.0, 0, intents + families
    for j in range(count):
        s = relevance[j]
        total_relevance += s
        scratch.log_relevance[j] = math.log(s) if s > 0 else _LOG_OF_ZERO
        scratch.bound[j] = np.inf
        for f in range(families):
            terms[j, f] = intents + f
        first_blend, previous_family = next_blend, -1
        for t in range(pool.starts[j], pool.starts[j + 1]):
            alignment = pool.alignments[t]
            f = alignment["family"]
            mass[alignment["intent"]] += s * alignment["share"]
            if f != previous_family:
                previous_family = f
                valued += 1
                totals[_VALUED_RELEVANCE, f] += s
                totals[_VALUED_COUNT, f] += 1
                alone = alignment["share"] == 1.0
                terms[j, f] = alignment["intent"] if alone else next_blend
                next_blend += not alone
        scratch.blended[j] = next_blend > first_blend
    for slot in range(intents + families, next_blend):
        gains[slot] = 1e30  # a bound that holds until the blend is first computed

    for v in range(intents):
        belief = pool.priors[v]
        if pool.baselines[v] > 0 and (
            policy["divide_by"] == _EVERYONE or not policy["wanes"][pool.families[v]]
        ):
            belief /= pool.baselines[v]
        elif policy["divide_by"] != _NOTHING and total_relevance > 0:
            belief /= mass[v] / total_relevance + _MASS_SMOOTHING
        if policy["prior_power"] != 1:
            belief **= policy["prior_power"]
        scratch.beliefs[v] = max(belief, _LEAST_BELIEF)
        gains[v] = totals[_EXPONENT, pool.families[v]] * math.log(scratch.beliefs[v])
    return bool(valued < count * families)


@step
def _update_neutral_gains(pool: Pool, count: int, intents: int, scratch: Scratch, families: int) -> None:
    """A candidate with no value for a family takes the relevance-weighted mean factor of the others."""
    totals = scratch.totals
    for f in range(families):
        totals[_MEAN_FACTOR, f] = 0.0
    for v in range(intents):
        totals[_MEAN_FACTOR, pool.families[v]] += scratch.beliefs[v] * scratch.mass[v]
    for f in range(families):
        if totals[_VALUED_COUNT, f] < count and totals[_VALUED_RELEVANCE, f] > 0:
            mean = max(totals[_MEAN_FACTOR, f] / totals[_VALUED_RELEVANCE, f], _LEAST_BELIEF)
            scratch.gains[intents + f] = totals[_EXPONENT, f] * math.log(mean)


@step
def _best_candidate(pool: Pool, count: int, policy: Array, relaxed: int, scratch: Scratch) -> int:
    """The earliest candidate of the highest value, or -1. Stale values bound fresh ones, so most are skipped."""
    bound, terms, gains, alignments = scratch.bound, scratch.terms, scratch.gains, pool.alignments
    families = policy["families"]
    best, best_value = -1, _TAKEN
    for j in range(count):
        if bound[j] <= best_value:
            continue
        value = scratch.log_relevance[j]
        for f in range(families):
            value += gains[terms[j, f]]
        if value > best_value and scratch.blended[j]:
            t, end = pool.starts[j], pool.starts[j + 1]
            while t < end:
                f, factor = alignments[t]["family"], 0.0
                alone = alignments[t]["share"] == 1.0
                while t < end and alignments[t]["family"] == f:
                    factor += scratch.beliefs[alignments[t]["intent"]] * alignments[t]["share"]
                    t += 1
                if not alone:
                    gains[terms[j, f]] = scratch.totals[_EXPONENT, f] * math.log(factor)
            value = scratch.log_relevance[j]
            for f in range(families):
                value += gains[terms[j, f]]
        bound[j] = value
        if value > best_value and (
            not policy["has_rules"]
            or relaxation_needed(alignments, pool.starts[j], pool.starts[j + 1], policy, scratch.limits)
            <= relaxed
        ):
            best, best_value = j, value
    return best


@step
def _pass_over(pool: Pool, chosen: int, policy: Array, strength: float, scratch: Scratch) -> None:
    """Suppose the viewer passes over the chosen item: each intent it serves becomes less likely."""
    scale = policy["satisfaction"] if policy["score_kind"] == _RELATIVE else 1.0
    remaining = 1.0 - min(scale * scratch.relevance[chosen], _MAX_PASS_PROBABILITY)
    if strength != 1:
        remaining **= strength
    for t in range(pool.starts[chosen], pool.starts[chosen + 1]):
        v, f = pool.alignments[t]["intent"], pool.alignments[t]["family"]
        scratch.seen_beliefs[t] = scratch.beliefs[v]
        if policy["wanes"][f]:
            scratch.beliefs[v] = max(scratch.beliefs[v] * remaining, _LEAST_BELIEF)
            scratch.gains[v] = scratch.totals[_EXPONENT, f] * math.log(scratch.beliefs[v])


@step
def select(
    pool: Pool,
    count: int,
    intents: int,
    policy: Array,
    strength: float,
    scratch: Scratch,
    slate: Array,
    size: int,
) -> None:
    """Fill `slate[:size]` with candidate numbers, where `size <= count`. Entries not -1 on entry are pinned.

    `policy` is one POLICY record, and `strength` the user's factor on gamma and on how fast beliefs wane.
    """
    any_lacks_a_family = _prepare(pool, count, intents, policy, strength, scratch)
    for position in range(size):
        if slate[position] >= 0:
            scratch.bound[slate[position]] = _TAKEN
    for position in range(size):
        if any_lacks_a_family:
            _update_neutral_gains(pool, count, intents, scratch, policy["families"])
        if policy["has_rules"]:
            mark_placed(pool.alignments, pool.starts, slate, size, position, intents, scratch.limits)
        for relaxed in range(RELAXATIONS + 1):
            if slate[position] >= 0:
                break
            slate[position] = _best_candidate(pool, count, policy, relaxed, scratch)
        scratch.bound[slate[position]] = _TAKEN
        _pass_over(pool, slate[position], policy, strength, scratch)


@kernel
def select_slate(
    scores: Array,
    starts: Array,
    alignments: Array,
    priors: Array,
    baselines: Array,
    families: Array,
    policies: Array,
    size: int,
) -> Array:
    """`select` for one pool, with its own scratch space. `policies` holds one POLICY record."""
    scratch = make_scratch(len(scores), len(alignments), len(priors), policies[0]["families"])
    slate = np.full(min(size, len(scores)), -1, np.int32)
    pool = Pool(scores, starts, alignments, priors, baselines, families)
    select(pool, len(scores), len(priors), policies[0], 1.0, scratch, slate, len(slate))
    return slate


def make_policy(gammas: Sequence[float], satisfaction: float, scores: ScoreKind, divide_by: Divisor) -> Array:
    """An array of one POLICY record, in which every family wanes, with no slate rules."""
    policy = np.zeros(1, POLICY)
    policy["gamma"][0, : len(gammas)], policy["wanes"] = gammas, True
    policy["families"], policy["satisfaction"], policy["prior_power"] = len(gammas), satisfaction, 1
    policy["score_kind"], policy["divide_by"] = SCORE_KINDS.index(scores), DIVISORS.index(divide_by)
    return policy
