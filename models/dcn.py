"""The intent network: Wang et al., "DCN V2: Improved Deep & Cross Network" (WWW 2021), a head per family.

Every head corrects the counts prior, and starts by correcting nothing.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from slatewise.features.compiled import Array
from slatewise.features.intents import BUILT_IN_FAMILIES, COMPONENTS, CREATOR, HORIZONS
from slatewise.features.profile import FEATURES
from slatewise.models.priors import Heads

_LOGGED = [name for name in FEATURES if name not in ("last_event_ms", "percentile", "hour", "weekday")]
_OFTEN_MISSING = ("completion_ratio", "gap_before_s", "since_consumed_s", "last_item_s", "mean_reach")
_CYCLES = {"hour": 24, "weekday": 7}
#: A model trained on other inputs is refused.
INPUTS = (
    *_LOGGED,
    *(f"evidence:{family}" for family in BUILT_IN_FAMILIES[1:]),
    *(f"missing:{name}" for name in _OFTEN_MISSING),
    *(f"{wave}:{name}" for wave in ("sin", "cos") for name in _CYCLES),
)

_LOGGED_COLUMNS = [FEATURES.index(name) for name in _LOGGED]
_MISSING_COLUMNS = [FEATURES.index(name) for name in _OFTEN_MISSING]
_CYCLE_COLUMNS = [FEATURES.index(name) for name in _CYCLES]
_RADIANS = np.array([2 * np.pi / period for period in _CYCLES.values()], np.float32)
#: A share of the catalogue or of all viewing is tiny, and its logarithm is what matters.
_MAGNIFY = np.array([1e4 if name.endswith(("_share", "_popularity")) else 1 for name in _LOGGED], np.float32)
_LEAST_SPREAD, _MOST_DEVIATIONS = 0.2, 4.0
_CROSS_LAYERS, _DEEP_WIDTHS = 2, (64, 32)
#: Gives the components that the counts prior leaves out a start.
_LEAST_WEIGHT = 0.03
_LEAST_PROBABILITY = 1e-4


def to_inputs(features: Array, evidence: Array) -> Array:
    """f4[rows, INPUTS], NaN where undefined, from f[rows, FEATURES] and f4[rows, families].

    Training and serving both go through here, in the precision that the feature log keeps.
    """
    features = features.astype(np.float32, copy=False)
    angles = features[:, _CYCLE_COLUMNS] * _RADIANS
    amounts = np.hstack([features[:, _LOGGED_COLUMNS] * _MAGNIFY, evidence[:, 1 : len(BUILT_IN_FAMILIES)]])
    missing = np.isnan(features[:, _MISSING_COLUMNS])
    return np.hstack([np.log1p(np.maximum(amounts, 0)), missing, np.sin(angles), np.cos(angles)], dtype=np.float32)


class Anchors(NamedTuple):
    """The counts prior, as the logits that the heads add to."""

    explore: Array  # f4[rows]
    mixtures: Array  # f4[rows, families, COMPONENTS]; -inf for a component with nothing in it


def to_anchors(counts: Heads, evidence: Array) -> Anchors:
    mixtures = np.log(counts.mixtures.astype(np.float32) + np.float32(_LEAST_WEIGHT))
    has_history = evidence > 0
    has_history[:, CREATOR] = True
    mixtures[:, :, :HORIZONS][~has_history] = -np.inf
    mixtures[:, CREATOR, HORIZONS:] = -np.inf
    explore = np.clip(counts.explore, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return Anchors(np.log(explore / (1 - explore)).astype(np.float32), mixtures)


class DeepCrossNetwork(nn.Module):
    center: Tensor
    spread: Tensor

    def __init__(self, families: int) -> None:
        super().__init__()
        width = len(INPUTS)
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.cross = nn.ModuleList(nn.Linear(width, width) for _ in range(_CROSS_LAYERS))
        self.deep = nn.ModuleList(nn.Linear(a, b) for a, b in zip((width, *_DEEP_WIDTHS), _DEEP_WIDTHS, strict=False))
        # Exploration is family 0, and uses one of its slots.
        self.heads = nn.Linear(width + _DEEP_WIDTHS[-1], families * COMPONENTS)
        for layer in (*self.cross, self.heads):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def standardise_like(self, inputs: Array) -> None:
        sample = np.ma.masked_invalid(inputs)
        self.center.copy_(torch.from_numpy(np.ma.filled(sample.mean(axis=0), 0)))
        # An input that never varied has taught nothing, so it is muted in case it varies later.
        spread = np.ma.filled(sample.std(axis=0), 0)
        self.spread.copy_(torch.from_numpy(np.where(spread > 1e-4, np.maximum(spread, _LEAST_SPREAD), 1e9)))

    def forward(self, inputs: Tensor, explore_anchor: Tensor, mixture_anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits of exploring, [rows], and of the mixtures, [rows, families, COMPONENTS]."""
        first = ((inputs - self.center) / self.spread).nan_to_num_(0.0).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        crossed = deep = first
        for layer in self.cross:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        for layer in self.deep:
            deep = layer(deep).relu_()
        logits = self.heads(torch.cat([crossed, deep], dim=1)).view(mixture_anchors.shape)
        return explore_anchor + logits[:, 0, 0], mixture_anchors + logits
