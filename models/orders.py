"""The slates that a batch calls for, and the settings of each, in the form that compiled code takes."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import orjson

from slatewise.features.compiled import Array
from slatewise.features.intents import CREATOR, REACH, TOPIC
from slatewise.models.beliefs import make_policy
from slatewise.models.composing import OPTIONS
from slatewise.models.gathering import FROM_MODEL, FROM_REQUEST, GIVEN_SCORES, MADE_SCORES, MODEL_SCORES
from slatewise.models.slate_config import SlatesConfig


class Variants:
    """Several sets of slate settings, numbered."""

    def __init__(self, configs: Sequence[SlatesConfig], families: Sequence[str]) -> None:
        self.configs = configs
        self.policies = np.stack([_policies(config, families) for config in configs])
        self.options = np.array([(c.personal, c.fresh_share, c.exclude_watched) for c in configs], OPTIONS)


def _policies(config: SlatesConfig, families: Sequence[str]) -> Array:
    """POLICY[3], by where the scores come from."""
    gammas = [config.gamma_of(family) for family in families]
    policies = np.repeat(make_policy(gammas, config.satisfaction, "relative", config.divide_by), 3)
    policies[GIVEN_SCORES] = make_policy(gammas, config.satisfaction, config.scores, config.divide_by)[0]
    policies["prior_power"][MODEL_SCORES] = config.model_prior_weight
    policies["satisfaction"][MODEL_SCORES] = config.model_satisfaction
    policies["wanes"][:, REACH] = False
    policies["most"][:, [CREATOR, TOPIC]] = config.max_per_creator or 0, config.max_per_topic or 0
    policies["spacing"][:, [CREATOR, TOPIC]] = config.creator_spacing, config.topic_spacing
    policies["has_rules"] = policies["most"].any() or policies["spacing"].any()
    return policies


class Wish(NamedTuple):
    """What a request asks for. Its candidates are packed at once: as objects, a batch's would overflow the cache."""

    #: How many it brings. None asks for built-in ones.
    candidates: int | None = None
    ids: bytes = b""  # a JSON array
    scores: bytes | None = None  # as doubles
    size: int | None = None
    exclude: list[str] | None = None
    pins: dict[str, int] | None = None

    @classmethod
    def of(
        cls,
        item_ids: list[str] | None,
        scores: list[float] | None = None,
        size: int | None = None,
        exclude: list[str] | None = None,
        pins: dict[str, int] | None = None,
    ) -> "Wish":
        if item_ids is None:
            return cls(None, b"", None, size, exclude, pins)
        packed = None if scores is None else struct.pack(f"{len(scores)}d", *scores)
        return cls(len(item_ids), orjson.dumps(item_ids), packed, size, exclude, pins)


NO_WISH = Wish()


class Orders:
    """Add them in the order of their events, one at most for each."""

    def __init__(self, variants: Variants, built_in_source: int) -> None:
        self.variants = variants
        self.jobs: list[tuple[int, ...]] = []  # in JOB's layout
        #: JSON arrays that hold `count` ids in all, and a double for each: a candidate's score, or a pin's position.
        self.ids: list[bytes] = []
        self.values: list[bytes] = []
        self.count = 0
        self._built_in_source = built_in_source

    def add(self, event: int, variant: int, seed: int, wish: Wish) -> None:
        config, start = self.variants.configs[variant], self.count
        count, ids, scores, size, exclude, pins = wish
        size = config.size if size is None else size
        if count is None:
            source, wanted = self._built_in_source, max(config.candidates, 2 * size)
            scoring = MODEL_SCORES if source == FROM_MODEL else MADE_SCORES
        else:
            source, wanted, scoring = FROM_REQUEST, 0, MADE_SCORES if scores is None else GIVEN_SCORES
            self._name(ids, count, scores)
        excluded_start = self.count
        if exclude:
            self._name(orjson.dumps(exclude), len(exclude), None)
        pins_start = self.count
        if pins or config.pins:
            # The request's own come first, and win.
            pins = (pins or {}) | config.pins | (pins or {})
            self._name(orjson.dumps(list(pins)), len(pins), struct.pack(f"{len(pins)}d", *pins.values()))
        spans = start, excluded_start, pins_start, self.count
        self.jobs.append((event, size, variant, source, seed, *spans, scoring, wanted, 0))

    def _name(self, ids: bytes, count: int, values: bytes | None) -> None:
        self.ids.append(ids)
        self.values.append(values or bytes(8 * count))
        self.count += count
