"""The slates that a batch calls for, and the settings of each, in the form that compiled code takes."""

from array import array
from collections.abc import Sequence

import numpy as np

from slatewise.features.compiled import Array
from slatewise.features.intents import CREATOR, REACH, TOPIC
from slatewise.features.messages import Request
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


class Orders:
    """Add them in the order of their events, one at most for each."""

    def __init__(self, variants: Variants, built_in_source: int) -> None:
        self.variants = variants
        self.jobs: list[tuple[int, ...]] = []  # in JOB's layout
        self.ids: list[str] = []
        self.values = array("d")
        self._built_in_source = built_in_source

    def add(self, event: int, variant: int, seed: int, request: Request | None) -> None:
        config, ids = self.variants.configs[variant], self.ids
        size, source, pins = config.size, self._built_in_source, config.pins
        scoring = MODEL_SCORES if source == FROM_MODEL else MADE_SCORES
        start = excluded_start = len(ids)
        if request:
            size = size if request.size is None else request.size
            if request.item_ids is not None:
                source, scoring = FROM_REQUEST, MADE_SCORES if request.scores is None else GIVEN_SCORES
                ids += request.item_ids
                self.values.fromlist(request.scores or [])
                excluded_start = len(ids)
            ids += request.exclude or ()
            if request.pins:
                pins = request.pins | {item: at for item, at in pins.items() if item not in request.pins}
        pins_start = len(ids)
        if len(self.values) < pins_start:
            self.values.frombytes(bytes(8 * (pins_start - len(self.values))))
        if pins:
            ids += pins
            self.values.extend(pins.values())
        wanted = 0 if source == FROM_REQUEST else max(config.candidates, 2 * size)
        spans = start, excluded_start, pins_start, len(ids)
        self.jobs.append((event, size, variant, source, seed, *spans, scoring, wanted, 0))
