"""What everyone watches, as of a model's training. A worker never counts this itself, so replay equals live."""

from typing import NamedTuple

import numpy as np

from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.intents import CREATOR, EXPLORATION, REACH, REACH_SHARES, WIDEST_REACH
from slatewise.features.keys import look_up

#: A watch counts half once this share of the training window has passed.
_HALF_LIFE = 0.12
#: Keeps a rare intent's prior from being divided by next to nothing.
_BASELINE_SMOOTHING = 0.005


class Popularity(NamedTuple):
    intent_keys: Array  # i8[intents], sorted
    intent_shares: Array  # f4[intents]: of the family's viewing
    item_keys: Array  # i8[watched items], sorted
    item_shares: Array  # f4[watched items]: of recent viewing
    item_tiers: Array  # i1[watched items]: places in REACH_SHARES
    tier_keys: Array  # i8[tiers]: their intents' keys

    def checked(self) -> "Popularity":
        lengths = {len(self.item_keys), len(self.item_shares), len(self.item_tiers)}
        if len(lengths) > 1 or len(self.intent_keys) != len(self.intent_shares):
            raise ValueError("its keys and shares differ in length")
        if len(self.tier_keys) != len(REACH_SHARES) or not np.isin(self.item_tiers, range(len(REACH_SHARES))).all():
            raise ValueError("it has other tiers of reach")
        return self

    def shares(self, keys: Array) -> Array:
        return _pick(self.intent_shares, look_up(self.intent_keys, keys), 0)

    def of_intents(self, keys: Array, families: Array) -> tuple[Array, Array]:
        """Their shares, and their baselines. A tier's is its share of the items, so its belief is a chance per item."""
        shares = self.shares(keys)
        baselines = np.where(np.isin(families, (EXPLORATION, CREATOR)), 0, shares + _BASELINE_SMOOTHING)
        if (is_tier := families == REACH).any():
            sizes = (np.bincount(self.item_tiers, minlength=len(self.tier_keys)) + 1) / (len(self.item_tiers) + 1)
            baselines[is_tier] = sizes[(keys[is_tier, None] == self.tier_keys).argmax(axis=1)]
        return shares, baselines

    def of_items(self, keys: Array) -> tuple[Array, Array]:
        """Their shares, and their intents of reach. One that nobody had watched has none, and is not buried."""
        places = look_up(self.item_keys, keys)
        return _pick(self.item_shares, places, 0), _pick(self.item_tiers, places, UNKNOWN - WIDEST_REACH) + WIDEST_REACH


def _pick(values: Array, places: Array, otherwise: int) -> Array:
    picked = np.full(places.shape, otherwise, values.dtype)
    picked[places >= 0] = values[places[places >= 0]]
    return picked


def measure_popularity(watched: Array, intent_keys: Array, intent_shares: Array, catalog: Catalog) -> Popularity:
    """From the keys of the items watched, in time order. The creators' shares join the other intents' given."""
    item_keys, numbers = np.unique(watched, return_inverse=True)
    weights = 0.5 ** (np.linspace(1, 0, len(watched)) / _HALF_LIFE)
    shares = np.bincount(numbers, weights / weights.sum())
    order, tiers = np.argsort(-shares, kind="stable"), np.empty(len(shares), np.int8)
    bounds = np.cumsum(list(REACH_SHARES.values()))[:-1]
    tiers[order] = np.searchsorted(bounds, shares[order].cumsum() - shares[order] / 2)

    starts, tags = catalog.tags_of(catalog.rows_of(item_keys), CREATOR)
    creator_keys, creators = np.unique(catalog.arrays.intents["key"][tags["intent"]], return_inverse=True)
    keys = np.append(intent_keys, creator_keys)
    all_shares = np.append(intent_shares, np.bincount(creators, np.repeat(shares, np.diff(starts)))).astype(np.float32)
    tier_keys = catalog.arrays.intents["key"][WIDEST_REACH : WIDEST_REACH + len(REACH_SHARES)].copy()
    return Popularity(
        np.sort(keys), all_shares[np.argsort(keys)], item_keys, shares.astype(np.float32), tiers, tier_keys
    )
