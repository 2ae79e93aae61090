"""Intent priors: each family's is a mixture of the user's own shares and everyone's.

A head only chooses the mixture, so a new creator or topic needs no training. Before any model, and
wherever a trained head does no better, smoothed counts choose it.
"""

from typing import NamedTuple

import numpy as np

from slatewise.features.catalog_arrays import CatalogArrays, catalog_share
from slatewise.features.compiled import Array, inlined, step
from slatewise.features.intents import (
    ANOTHER_CREATOR,
    CATALOG_SHARE,
    COMPONENTS,
    CREATOR,
    EXPLORATION,
    EXPLORE,
    FAMILIAR,
    HORIZONS,
    LONG,
    POPULARITY,
    SHORT,
    SLOW,
    TOP_INTENTS,
    VISIT_LENGTH,
)
from slatewise.features.tally import Tally, member_slot

#: A family's likeliest intents, best first. Unused entries have intent -1.
TOP = np.dtype([("probability", "f8"), ("intent", "i8")])

# Smoothing, as a number of imagined watches, and how many of those are of a familiar creator.
_PSEUDO_WATCHES = 4.0
_PSEUDO_FAMILIAR = 0.3


class Heads(NamedTuple):
    explore: Array  # f8[moments]: the probability that the next consumed watch is of a new creator
    mixtures: Array  # f8[moments, families, COMPONENTS]; the creators' is given a familiar one


def heads_from_counts(repeat_slow: Array, evidence: Array) -> Heads:
    """`repeat_slow` is that feature, as f[moments], and `evidence` f[moments, families]."""
    # In the precision that the feature log keeps, so that training sees the same prior.
    watches, repeat_slow = evidence.astype(np.float64), repeat_slow.astype(np.float32)
    mixtures = np.zeros((*watches.shape, COMPONENTS))
    mixtures[:, :, SLOW] = watches / (watches + _PSEUDO_WATCHES)
    mixtures[:, CREATOR, SLOW] = 1
    mixtures[:, :, CATALOG_SHARE] = 1 - mixtures[:, :, SLOW]
    familiar = (repeat_slow * watches[:, CREATOR] + _PSEUDO_FAMILIAR) / (watches[:, CREATOR] + _PSEUDO_WATCHES)
    return Heads(1 - familiar, mixtures)


@step
def scale_mixtures(heads: Heads, moment: int, totals: Array, scales: Array) -> None:
    """Fold a tally's totals into one moment's mixtures: `scales` is f8[families, COMPONENTS]."""
    for family in range(len(totals)):
        weight = 1 - heads.explore[moment] if family == CREATOR else 1.0
        for c in range(COMPONENTS):
            scales[family, c] = weight * heads.mixtures[moment, family, c]
            if c < HORIZONS:
                scales[family, c] = scales[family, c] / totals[family, c] if totals[family, c] > 0 else 0.0


@inlined
def prior_of(intent: int, explore: float, scales: Array, tally: Tally, members: int, catalog: CatalogArrays) -> float:
    if intent in (EXPLORE, ANOTHER_CREATOR):
        return explore
    if intent == FAMILIAR:
        return 1 - explore
    family, prior = catalog.intents[intent]["family"], 0.0
    if family != CREATOR:
        prior += scales[family, CATALOG_SHARE] * catalog_share(catalog.intents, catalog.family_sizes, intent)
        prior += scales[family, POPULARITY] * catalog.intents[intent]["popularity"]
    slot = member_slot(tally.members, members, catalog.intents, intent)
    if slot >= 0:
        for h in range(HORIZONS):
            prior += scales[family, h] * tally.weights[slot, h]
    return prior


@step
def rank_intents(
    explore: float, scales: Array, tally: Tally, members: int, catalog: CatalogArrays, tops: Array
) -> None:
    """Fill TOP[families, TOP_INTENTS]: the fixed intents in their own order, and the user's likeliest others."""
    for family in range(len(tops)):
        for rank in range(TOP_INTENTS):
            tops[family, rank]["intent"], tops[family, rank]["probability"] = -1, -1.0
    for intent in range(LONG + 1):
        top = tops[EXPLORATION, intent] if intent < SHORT else tops[VISIT_LENGTH, intent - SHORT]
        top["intent"], top["probability"] = intent, prior_of(intent, explore, scales, tally, members, catalog)
    # From the end, so that of two equals the one that the user came to later wins.
    for slot in range(members - 1, -1, -1):
        intent, family = tally.members[slot]["intent"], tally.members[slot]["family"]
        prior, rank = prior_of(intent, explore, scales, tally, members, catalog), TOP_INTENTS - 1
        if family == VISIT_LENGTH or prior <= tops[family, rank]["probability"]:
            continue
        while rank > 0 and prior > tops[family, rank - 1]["probability"]:
            tops[family, rank]["intent"] = tops[family, rank - 1]["intent"]
            tops[family, rank]["probability"] = tops[family, rank - 1]["probability"]
            rank -= 1
        tops[family, rank]["intent"], tops[family, rank]["probability"] = intent, prior
