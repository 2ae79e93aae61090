"""The diversifier's quantities: each candidate's relevance, each intent's belief, and the values they make.

A candidate's value is the logarithm of the formula in docs/algorithms.md, in fixed point. It is a sum of one
term for each family. Integers add exactly, so a value can follow its terms' changes without drifting.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from slatewise.features.compiled import Array, Record, inlined, step
from slatewise.features.intents import MAX_FAMILIES

ScoreKind = Literal["relative", "logit", "probability"]
SCORE_KINDS: tuple[ScoreKind, ...] = ("relative", "logit", "probability")
_RELATIVE, _LOGIT, _PROBABILITY = range(3)

Divisor = Literal["everyone", "mass", "nothing"]
DIVISORS: tuple[Divisor, ...] = ("everyone", "mass", "nothing")
_EVERYONE, _MASS, _NOTHING = range(3)

_MASS_SMOOTHING = 0.02
_MAX_PASS_PROBABILITY = 0.999
_LEAST_BELIEF = 1e-300
#: With the floor above, a sum of MAX_FAMILIES terms stays well above _NO_RELEVANCE.
_ONE = float(1 << 48)
#: Such candidates still fill the page, in their order.
_NO_RELEVANCE = -3 * 10**18

#: One candidate's alignment with one intent. `group` is the creator or topic that slate rules count.
ALIGNMENT = np.dtype([("share", "f8"), ("intent", "u4"), ("group", "u4"), ("family", "u4")], align=True)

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


def make_policy(gammas: Sequence[float], satisfaction: float, scores: ScoreKind, divide_by: Divisor) -> Array:
    """An array of one POLICY record, in which every family wanes, with no slate rules."""
    policy = np.zeros(1, POLICY)
    policy["gamma"][0, : len(gammas)], policy["wanes"] = gammas, True
    policy["families"], policy["satisfaction"], policy["prior_power"] = len(gammas), satisfaction, 1
    policy["score_kind"], policy["divide_by"] = SCORE_KINDS.index(scores), DIVISORS.index(divide_by)
    return policy


class Pool(NamedTuple):
    """One slate's candidates. Intents are numbered from 0 within the pool."""

    scores: Array  # f8[candidates]
    starts: Array  # i4[candidates + 1], into `alignments`
    alignments: Array  # ALIGNMENT[...]; a candidate's are adjacent within each family
    priors: Array  # f8[intents]
    baselines: Array  # f8[intents]: what to divide the prior by in place of its mass, or 0
    families: Array  # i4[intents]


#: What a candidate's term of one family follows, if it is no single intent: the mean of the others' factors,
#: a blend of its own intents, or nothing.
NEUTRAL, _BLEND, _FIXED = -1, -2, -3

#: One family within a pool.
FAMILY = np.dtype([("exponent", "f8"), ("relevance", "f8"), ("valued", "i8"), ("neutral_term", "i8")])
#: One intent within a pool.
BELIEF = np.dtype([("belief", "f8"), ("mass", "f8"), ("term", "i8")])


class Values(NamedTuple):
    relevance: Array  # f8[candidates]
    values: Array  # i8[candidates]; too high, for one whose blends are out of date
    follows: Array  # i4[families, candidates]: an intent, or one of the above
    blends: Array  # i8[candidates]: the part of the value that comes from blends
    has_blend: Array  # bool[candidates]
    beliefs: Array  # BELIEF[intents]
    families: Array  # FAMILY[families]


@inlined
def _term(exponent: float, factor: float) -> int:
    return int(_ONE * exponent * math.log(factor))


@step
def _to_relevance(scores: Array, count: int, kind: int, relevance: Array) -> None:
    lowest, highest = np.inf, -np.inf
    for j in range(count):
        lowest, highest = min(lowest, scores[j]), max(highest, scores[j])
    if kind != _RELATIVE:
        for j in range(count):
            relevance[j] = 1.0 / (1.0 + math.exp(-scores[j])) if kind == _LOGIT else max(scores[j], 0.0)
        return
    # Halved where they are shifted, so that the range of two huge scores cannot overflow.
    scale, shift = (0.5, lowest / 2) if lowest < 0 else (1.0, 0.0)
    for j in range(count):
        relevance[j] = 1.0 if lowest == highest else (scale * scores[j] - shift) / (scale * highest - shift)


@inlined
def blended_terms(alignments: Array, start: int, end: int, beliefs: Array, families: Array) -> int:
    """The sum of a candidate's terms for the families in which it has several intents."""
    total, factor = 0, 0.0
    for t in range(np.uint32(start), np.uint32(end)):
        alignment = alignments[t]
        if alignment["share"] != 1.0:
            factor += beliefs[alignment["intent"]]["belief"] * alignment["share"]
            if t + 1 == end or alignments[t + 1]["family"] != alignment["family"]:
                total += _term(families[alignment["family"]]["exponent"], factor)
                factor = 0.0
    return total


@step
def _weigh_intents(pool: Pool, count: int, intents: int, out: Values) -> float:
    """Set each intent's mass, and what each candidate follows. Returns the sum of the relevance."""
    follows, beliefs, total = out.follows, out.beliefs, 0.0
    for v in range(intents):
        beliefs[v]["mass"] = 0.0
    for j in range(count):
        s, has_blend = out.relevance[j], False
        total += s
        for t in range(np.uint32(pool.starts[j]), np.uint32(pool.starts[j + 1])):
            alignment = pool.alignments[t]
            beliefs[alignment["intent"]]["mass"] += s * alignment["share"]
            is_blend = alignment["share"] != 1.0
            follows[alignment["family"], j] = _BLEND if is_blend else np.int32(alignment["intent"])
            has_blend |= is_blend
        out.has_blend[j] = has_blend and s > 0
    return total


@step
def prepare(pool: Pool, count: int, intents: int, policy: Record, strength: float, out: Values) -> None:
    """Set the first beliefs and every candidate's value, less its neutral terms."""
    relevance, values, beliefs = out.relevance, out.values, out.beliefs
    _to_relevance(pool.scores, count, policy["score_kind"], relevance)
    for f in range(policy["families"]):
        family, gamma = out.families[f], policy["gamma"][f] * (strength if policy["wanes"][f] else 1.0)
        family["exponent"], family["relevance"], family["neutral_term"] = gamma / (1.0 + gamma), 0.0, 0
        for j in range(count):
            out.follows[f, j] = NEUTRAL
    total = _weigh_intents(pool, count, intents, out)

    for v in range(intents):
        f, belief = pool.families[v], pool.priors[v]
        if pool.baselines[v] > 0 and (policy["divide_by"] == _EVERYONE or not policy["wanes"][f]):
            belief /= pool.baselines[v]
        elif policy["divide_by"] != _NOTHING and total > 0:
            belief /= beliefs[v]["mass"] / total + _MASS_SMOOTHING
        if policy["prior_power"] != 1:
            belief **= policy["prior_power"]
        beliefs[v]["belief"] = max(belief, _LEAST_BELIEF)
        beliefs[v]["term"] = _term(out.families[f]["exponent"], beliefs[v]["belief"])
        out.families[f]["relevance"] += beliefs[v]["mass"]

    for j in range(count):
        start, end = pool.starts[j], pool.starts[j + 1]
        out.blends[j] = blended_terms(pool.alignments, start, end, beliefs, out.families) if out.has_blend[j] else 0
        values[j] = _term(1.0, relevance[j]) + out.blends[j] if relevance[j] > 0 else _NO_RELEVANCE
        for f in range(0 if relevance[j] > 0 else policy["families"]):
            out.follows[f, j] = _FIXED
    for f in range(policy["families"]):
        follows, neutral = out.follows[f], 0
        for j in range(count):
            values[j] += beliefs[np.uint32(max(follows[j], 0))]["term"] * (follows[j] >= 0) if intents else 0
            neutral += follows[j] == NEUTRAL
        out.families[f]["valued"] = count - neutral


@step
def neutral_change(pool: Pool, intents: int, f: int, out: Values) -> int:
    """A candidate with no value for a family takes the relevance-weighted mean factor of those that have one.

    Returns how much that term has changed since the last call.
    """
    family, weighted = out.families[f], 0.0
    for v in range(intents):
        weighted += out.beliefs[v]["belief"] * out.beliefs[v]["mass"] * (pool.families[v] == f)
    before = family["neutral_term"]
    family["neutral_term"] = _term(family["exponent"], max(weighted / family["relevance"], _LEAST_BELIEF))
    return int(family["neutral_term"] - before)


@inlined
def remaining_belief(policy: Record, relevance: float, strength: float) -> float:
    """How much of the belief in an item's intents is left if the viewer passes over it."""
    scale = policy["satisfaction"] if policy["score_kind"] == _RELATIVE else 1.0
    remaining = 1.0 - min(scale * relevance, _MAX_PASS_PROBABILITY)
    return float(remaining if strength == 1 else remaining**strength)


@inlined
def wane(belief: Record, exponent: float, remaining: float) -> int:
    """Shrink one BELIEF record, and return how much its term changes."""
    before = belief["term"]
    belief["belief"] = max(belief["belief"] * remaining, _LEAST_BELIEF)
    belief["term"] = _term(exponent, belief["belief"])
    return int(belief["term"] - before)
