"""Fill a slate greedily, so that it serves each intent a viewer may have come with.

After Wang et al., "Beyond Item Dissimilarities: Diversifying by Intent in Recommender Systems" (KDD 2025),
extended to several intent families at once. docs/algorithms.md has the formulas. This is the only
selection loop: the engine calls `select`, and dense.py wraps it for plain arrays.

A change to one intent reaches its candidates in a pass that the processor vectorises. A blend of several
intents needs a logarithm, so it is left out of date until its candidate leads: beliefs only fall.
"""

from typing import NamedTuple

import numpy as np

from slatewise.features.compiled import Array, Record, inlined, kernel, step
from slatewise.models.beliefs import (
    BELIEF,
    FAMILY,
    NEUTRAL,
    Pool,
    Values,
    blended_terms,
    neutral_change,
    prepare,
    remaining_belief,
    wane,
)
from slatewise.models.slate_rules import RELAXATIONS, Limits, make_limits, mark_placed, relaxation_needed

#: The best candidate is found through the maximum of each block of this many.
_BLOCK = 32
#: The value of a candidate that is out of the running. Later changes cannot lift it past _IN_PLAY.
_TAKEN, _IN_PLAY = -6 * 10**18, -5 * 10**18


class Scratch(NamedTuple):
    """Working arrays, reused from slate to slate."""

    now: Values
    maxima: Array  # i8[blocks]
    set_aside: Array  # i8[candidates, 2]: each one that a rule holds back from a position, and its value
    seen_beliefs: Array  # f8[alignments]: for chosen items, the belief at the moment of choice
    limits: Limits


@kernel
def make_scratch(candidates: int, alignments: int, intents: int, families: int) -> Scratch:
    blocks = candidates // _BLOCK + 1
    room = blocks * _BLOCK
    values = Values(
        np.empty(room),
        np.empty(room, np.int64),
        np.empty((families, room), np.int32),
        np.empty(room, np.int64),
        np.empty(room, np.bool_),
        np.empty(intents, BELIEF),
        np.empty(families, FAMILY),
    )
    return Scratch(
        values, np.empty(blocks, np.int64), np.empty((room, 2), np.int64), np.empty(alignments), make_limits(intents)
    )


@inlined
def _block_maximum(values: Array, block: int) -> int:
    best, first = _TAKEN, np.uint64(block * _BLOCK)
    for lane in range(_BLOCK):
        best = max(best, values[first + np.uint64(lane)])
    return best


@inlined
def _leader(values: Array, maxima: Array, blocks: int) -> int:
    """The earliest candidate of the highest value, or -1 if none is in play."""
    best = _TAKEN
    for block in range(blocks):
        best = max(best, maxima[block])
    if best < _IN_PLAY:
        return -1
    block, lane = blocks, _BLOCK
    for other in range(blocks):
        block = min(block, other if maxima[other] == best else blocks)
    for other in range(_BLOCK):
        lane = min(lane, other if values[np.uint64(block * _BLOCK + other)] == best else _BLOCK)
    return block * _BLOCK + lane


@inlined
def _shift(values: Array, follows: Array, count: int, followed: int, change: int) -> None:
    for j in range(count):
        values[j] += change if follows[j] == followed else 0


@inlined
def _choose(pool: Pool, blocks: int, policy: Record, scratch: Scratch) -> int:
    """The best candidate that fits the rules, or else the best of those that need the fewest dropped."""
    now, values, maxima, set_aside = scratch.now, scratch.now.values, scratch.maxima, scratch.set_aside
    for block in range(blocks):
        maxima[block] = _block_maximum(values, block)
    chosen, fewest, held_back = -1, RELAXATIONS + 1, 0
    while fewest:
        j = _leader(values, maxima, blocks)
        if j < 0:
            break
        start, end = pool.starts[j], pool.starts[j + 1]
        blends = blended_terms(pool.alignments, start, end, now.beliefs, now.families) if now.has_blend[j] else 0
        if blends != now.blends[j]:
            values[j] += blends - now.blends[j]
            now.blends[j] = blends
        else:
            needed = (
                relaxation_needed(pool.alignments, start, end, policy, scratch.limits) if policy["has_rules"] else 0
            )
            if needed < fewest:
                chosen, fewest = j, needed
            if not needed:
                break
            set_aside[held_back, 0], set_aside[held_back, 1], values[j] = j, values[j], _TAKEN
            held_back += 1
        maxima[j // _BLOCK] = _block_maximum(values, j // _BLOCK)
    for entry in range(held_back):
        values[set_aside[entry, 0]] = set_aside[entry, 1]
    return chosen


@step
def select(
    pool: Pool, count: int, intents: int, policy: Record, strength: float, scratch: Scratch, slate: Array, size: int
) -> None:
    """Fill `slate[:size]` with candidate numbers, where `size <= count`. Entries not -1 on entry are pinned.

    `policy` is one POLICY record, and `strength` the user's factor on gamma and on how fast beliefs wane.
    """
    now, blocks = scratch.now, count // _BLOCK + 1
    prepare(pool, count, intents, policy, strength, now)
    for j in range(count, blocks * _BLOCK):
        now.values[j] = _TAKEN
    for position in range(size):
        if slate[position] >= 0:
            now.values[slate[position]] = _TAKEN
    # Whole blocks, so that the vectorised passes have no remainder. The padding stays out of play.
    padded = blocks * _BLOCK
    for f in range(policy["families"]):
        for j in range(count, padded):
            now.follows[f, j] = intents
    for position in range(size):
        for f in range(policy["families"]):
            if now.families[f]["valued"] < count and now.families[f]["relevance"] > 0:
                _shift(now.values, now.follows[f], padded, NEUTRAL, neutral_change(pool, intents, f, now))
        if slate[position] < 0:
            if policy["has_rules"]:
                mark_placed(pool.alignments, pool.starts, slate, size, position, intents, scratch.limits)
            slate[position] = _choose(pool, blocks, policy, scratch)
        chosen = slate[position]
        now.values[chosen] = _TAKEN
        # Suppose the viewer passes over it: each intent that it serves becomes less likely.
        remaining = remaining_belief(policy, now.relevance[chosen], strength)
        for t in range(pool.starts[chosen], pool.starts[chosen + 1]):
            v, f = pool.alignments[t]["intent"], pool.alignments[t]["family"]
            scratch.seen_beliefs[t] = now.beliefs[v]["belief"]
            if policy["wanes"][f]:
                _shift(
                    now.values, now.follows[f], padded, v, wane(now.beliefs[v], now.families[f]["exponent"], remaining)
                )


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
