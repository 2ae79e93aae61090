"""Caps and spacing per creator or topic, and the order in which they give way."""

from typing import NamedTuple

import numpy as np

from slatewise.features.compiled import Array, Record, kernel, step
from slatewise.features.intents import CREATOR

#: When no candidate fits a position, rules are dropped for that position in this order.
_TOPIC_SPACING, _CREATOR_SPACING, _TOPIC_CAP, _CREATOR_CAP = range(1, 5)
RELAXATIONS = _CREATOR_CAP


class Limits(NamedTuple):
    """What is on the slate so far, by group."""

    placed: Array  # i4[groups]
    distance: Array  # i4[groups]: from the position being filled to the group's nearest item


@kernel
def make_limits(groups: int) -> Limits:
    return Limits(np.empty(groups, np.int32), np.empty(groups, np.int32))


@step
def mark_placed(
    alignments: Array, starts: Array, slate: Array, size: int, position: int, groups: int, limits: Limits
) -> None:
    """Count the items placed so far, and those pinned further down."""
    for group in range(groups):
        limits.placed[group] = 0
        limits.distance[group] = 1 << 30
    for other in range(size):
        if slate[other] >= 0:
            for t in range(starts[slate[other]], starts[slate[other] + 1]):
                group = alignments[t]["group"]
                limits.placed[group] += 1
                limits.distance[group] = min(limits.distance[group], abs(other - position))


@step
def relaxation_needed(alignments: Array, start: int, end: int, policy: Record, limits: Limits) -> int:
    """How many rules must be dropped before the candidate with `alignments[start:end]` fits."""
    needed = 0
    for t in range(start, end):
        family, group = alignments[t]["family"], alignments[t]["group"]
        if 0 < policy["most"][family] <= limits.placed[group]:
            needed = max(needed, _CREATOR_CAP if family == CREATOR else _TOPIC_CAP)
        elif limits.distance[group] <= policy["spacing"][family]:
            needed = max(needed, _CREATOR_SPACING if family == CREATOR else _TOPIC_SPACING)
    return needed
