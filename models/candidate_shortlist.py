"""From a live history to a shortlist of items, each with the features that the ranker weighs."""

import math
import threading
from typing import NamedTuple

import numpy as np

from slatewise.features.compiled import Array, step
from slatewise.models.candidate_signals import AGE_HALF_LIVES, LINK_KINDS, POPULARITY_HALF_LIVES, Signals
from slatewise.models.edua import Edua
from slatewise.models.edua_attention import dot
from slatewise.models.interactions import spans
from slatewise.models.retrieval_selection import cutoff

_AGES = len(AGE_HALF_LIVES)
_POPULARITIES = len(POPULARITY_HALF_LIVES)

# Where each group of features begins.
LINKS = 0
POPULARITY = LINKS + LINK_KINDS * _AGES
TOPICS = POPULARITY + _POPULARITIES
EDUA = TOPICS + _AGES
HISTORY_LENGTH = EDUA + 1
FEATURES = HISTORY_LENGTH + 1

_LINKED_SHARE = 0.7
"""How much of a shortlist links may fill. Recently popular items fill the rest."""
_TAKEN = np.float32(-1e30)
_FOCUS = 16
"""EDUA sees this many of the newest watches, about as many as in a training step."""


class Shortlists(NamedTuple):
    """Row i holds `sizes[i]` items. What lies beyond them is 0."""

    sizes: Array
    """int64[n]."""
    items: Array
    """int32[n, width]."""
    features: Array
    """float32[n, FEATURES, width]."""


class _Scratch(NamedTuple):
    """The items that one history reaches, each in a slot. Slot 0 is none. Totals are 0 between rows."""

    slots: Array  # int32[items]
    items: Array  # int32[slots]
    totals: Array  # float32[slots, LINK_KINDS * ages]
    promise: Array  # float32[slots]: a rough score, or _TAKEN
    topic_totals: Array  # float32[topics, ages]


class Shortlister(threading.local):
    """Each thread gets its own working arrays, which are too large to allocate on every call."""

    def __init__(self, signals: Signals, edua: Edua, popular: Array) -> None:
        """popular: int32[...], the recently most popular items first."""
        self.signals, self.edua, self.popular = signals, edua, popular
        n_items = len(signals.popularity)
        self.scratch = _Scratch(
            np.zeros(n_items, np.int32),
            np.zeros(n_items + 2, np.int32),
            np.zeros((n_items + 1, LINK_KINDS * _AGES), np.float32),
            np.zeros(n_items + 1, np.float32),
            np.zeros((signals.topics.max(initial=0) + 1, _AGES), np.float32),
        )
        ordered = np.any(signals.age_weights < 1)
        self.focus = _FOCUS if ordered else len(signals.age_weights)

    def shortlist(self, starts: Array, items: Array, users: Array, width: int, exclude: bool) -> Shortlists:
        """starts: int64[n + 1], into the histories `items` (int32[...]). users: int32[n]."""
        newest = spans(items, np.maximum(starts[:-1], starts[1:] - self.focus), starts[1:])
        queries = self.edua.queries(*newest, users)
        out = Shortlists(
            np.zeros(len(users), np.int64),
            np.zeros((len(users), width), np.int32),
            np.zeros((len(users), FEATURES, width), np.float32),
        )
        _fill(self.signals, self.popular, self.edua.item_points, queries, starts, items, exclude, self.scratch, out)
        return out


@step
def _fill(
    signals: Signals,
    popular: Array,
    item_points: Array,
    queries: Array,
    starts: Array,
    items: Array,
    exclude: bool,
    scratch: _Scratch,
    out: Shortlists,
) -> None:
    for row in range(len(queries)):
        history = items[starts[row] : starts[row + 1]]
        chosen, features = out.items[row], out.features[row]
        used = _follow_links(signals, history, exclude, scratch)
        size = out.sizes[row] = _choose(popular, used, scratch, chosen)
        _describe(signals, history, chosen, size, scratch, features)

        mean = np.float32(0)
        for j in range(size):
            features[EDUA, j] = dot(queries, row, item_points, chosen[j])
            mean += features[EDUA, j] / np.float32(size)
        for j in range(size):
            features[EDUA, j] -= mean

        for slot in range(used):
            scratch.slots[scratch.items[slot]] = 0
            for column in range(LINK_KINDS * _AGES):
                scratch.totals[slot, column] = 0


@step
def _follow_links(signals: Signals, history: Array, exclude: bool, scratch: _Scratch) -> int:
    """Total the links from the history to each item. Returns the number of slots in use."""
    # Unsigned indices spare the check for a negative one.
    slots, reached, totals = scratch.slots, scratch.items, scratch.totals
    used = 1
    for age in range(min(len(history), len(signals.age_depths))):
        # A tuple stays in registers, where an array would be read again after every store.
        weights = (signals.age_weights[age, 0], signals.age_weights[age, 1], signals.age_weights[age, 2])
        for kind in range(LINK_KINDS):
            row = kind * len(slots) + history[len(history) - 1 - age]
            first = signals.link_starts[row]
            for at in range(first, min(signals.link_starts[row + 1], first + signals.age_depths[age])):
                item, strength = np.uint32(signals.link_items[at]), signals.link_strengths[at]
                # Whether an item is new cannot be predicted, so no branch depends on it.
                is_new = slots[item] == 0
                slot = np.uint32(slots[item] + used * is_new)
                slots[item], reached[used] = slot, item
                used += is_new
                for k in range(_AGES):
                    totals[slot, kind * _AGES + k] += strength * weights[k]

    scratch.promise[0] = _TAKEN
    for filled in range(1, used):
        promise = np.float32(0)
        for column in range(LINK_KINDS * _AGES):
            promise += totals[filled, column]
        scratch.promise[filled] = promise
    for item in history if exclude else history[:0]:
        if slots[item] == 0:
            slots[item], reached[used] = used, item
            used += 1
        scratch.promise[slots[item]] = _TAKEN
    return used


@step
def _choose(popular: Array, used: int, scratch: _Scratch, chosen: Array) -> int:
    """Take the best-linked items, then popular ones. Returns how many."""
    least = max(cutoff(scratch.promise, used, int(_LINKED_SHARE * len(chosen))), 0)
    size = 0
    for slot in range(1, used):
        if scratch.promise[slot] >= least and size < len(chosen):
            chosen[size], scratch.promise[slot] = scratch.items[slot], _TAKEN
            size += 1
    for item in popular:
        if size == len(chosen):
            break
        slot = scratch.slots[item]
        if slot == 0 or scratch.promise[slot] > _TAKEN:
            chosen[size] = item
            size += 1
    return size


@step
def _describe(signals: Signals, history: Array, chosen: Array, size: int, scratch: _Scratch, features: Array) -> None:
    """Write every feature but EDUA's score."""
    topic_starts, topics, topic_totals = signals.topic_starts, signals.topics, scratch.topic_totals
    length = min(len(history), len(signals.age_weights))
    for age in range(length):
        item = history[len(history) - 1 - age]
        for at in range(topic_starts[item], topic_starts[item + 1]):
            for k in range(_AGES):
                topic_totals[topics[at], k] += signals.age_weights[age, k]

    log_length = math.log1p(length)
    for j in range(size):
        item = chosen[j]
        for column in range(LINK_KINDS * _AGES):
            features[LINKS + column, j] = scratch.totals[scratch.slots[item], column]
        for k in range(_POPULARITIES):
            features[POPULARITY + k, j] = signals.popularity[item, k]
        share = np.float32(1) / np.float32(max(topic_starts[item + 1] - topic_starts[item], 1))
        for at in range(topic_starts[item], topic_starts[item + 1]):
            for k in range(_AGES):
                features[TOPICS + k, j] += share * topic_totals[topics[at], k]
        features[HISTORY_LENGTH, j] = log_length

    # Means over the history, so that long and short ones compare. The root tames their long tail.
    for k in range(_AGES):
        total = np.float32(1)
        for age in range(length):
            total += signals.age_weights[age, k]
        for kind in range(LINK_KINDS + 1):
            group = LINKS + kind * _AGES if kind < LINK_KINDS else TOPICS
            for j in range(size):
                features[group + k, j] = np.sqrt(features[group + k, j] / total)

    for item in history:
        for at in range(topic_starts[item], topic_starts[item + 1]):
            for k in range(_AGES):
                topic_totals[topics[at], k] = 0
