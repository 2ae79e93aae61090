"""How slates are built, and the experiments that vary it from user to user."""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated

from pydantic import Field, field_validator

from slatewise.features.config import Config
from slatewise.features.keys import text_key
from slatewise.features.messages import MAX_SLATE_SIZE, Position
from slatewise.models.beliefs import Divisor, ScoreKind

DEFAULT_WEIGHTS = {"exploration": 0.1, "creator": 0.1, "visit_length": 0.05, "topic": 1.0, "reach": 0.4}
CUSTOM_WEIGHT = 0.5

_Count = Annotated[int, Field(ge=1, le=MAX_SLATE_SIZE)]
_Spacing = Annotated[int, Field(ge=0, le=MAX_SLATE_SIZE)]


class SlatesConfig(Config):
    size: _Count = 10
    """Items on a slate, unless a request says otherwise."""
    gamma: float = Field(1.5, ge=0, le=1e6)
    """How strongly to diversify. 0 keeps the ranker's order."""
    weights: dict[str, Annotated[float, Field(ge=0, le=1e6)]] = DEFAULT_WEIGHTS
    """Each family's multiple of gamma. One that is left out keeps its default, and a custom one has 0.5."""
    personal: float = Field(0.5, ge=0, le=1)
    """How far a user's diversity percentile moves their diversification: by up to this share, either way."""
    scores: ScoreKind = "relative"
    """What a request's scores are: of any scale, logits, or calibrated probabilities."""
    satisfaction: float = Field(0.7, gt=0, lt=1)
    """For relative scores: the chance that the best candidate satisfies a viewer whose intent it serves."""
    divide_by: Divisor = "everyone"
    """What a prior is measured against: everyone's share of the intent, or its share of the candidates' relevance."""
    on_watch: bool = True
    """Send a slate after every consumed watch."""
    exclude_watched: bool = True
    """Leave out the items in the user's retained history."""
    candidates: int = Field(80, ge=1, le=2000)
    """Built-in candidates for a slate; at least twice its size."""
    model_prior_weight: float = Field(0.1, ge=0, le=1)
    """How much priors count for the candidate model's items, whose scores already reflect the same history."""
    model_satisfaction: float = Field(0.4, gt=0, lt=1)
    """`satisfaction`, for the candidate model's items."""
    fresh_share: float = Field(0.05, ge=0, le=1)
    """Of the places on a slate from the candidate model, the share kept for items that it does not know."""
    max_per_creator: _Count | None = None
    """The most items of one creator on a slate."""
    max_per_topic: _Count | None = None
    """The most items of one topic on a slate."""
    creator_spacing: _Spacing = 0
    """The fewest other items between two of one creator."""
    topic_spacing: _Spacing = 0
    """The fewest other items between two of one topic."""
    pins: dict[str, Position] = Field({}, max_length=MAX_SLATE_SIZE)
    """Item id to its position on every slate, from 1."""

    def gamma_of(self, family: str) -> float:
        return self.gamma * self.weights.get(family, DEFAULT_WEIGHTS.get(family, CUSTOM_WEIGHT))


class Variant(SlatesConfig):
    """Takes any key of `slates`. Those that it leaves out keep their value there."""

    share: float = Field(1, gt=0)
    """Its part of the users, relative to the other variants."""


class ExperimentConfig(Config):
    name: str = "experiment"
    """Salts the assignment: a new name deals the users out afresh."""
    variants: dict[str, Variant] = Field({})
    """Variant name to its share and slate settings."""

    @field_validator("variants")
    @classmethod
    def _sort(cls, variants: dict[str, Variant]) -> dict[str, Variant]:
        """So that the order in a file does not move users."""
        return dict(sorted(variants.items()))


class Experiment:
    """Deals users to variants. With none defined there is one, with no name."""

    def __init__(self, config: ExperimentConfig, slates: SlatesConfig) -> None:
        self.names: list[str | None] = list(config.variants) or [None]
        self.configs = [_overlay(slates, variant) for variant in config.variants.values()] or [slates]
        shares = list(accumulate(variant.share for variant in config.variants.values()))
        self._bounds = [share / shares[-1] * 2**63 for share in shares[:-1]]
        self._salt = config.name

    def assign(self, user_ids: list[str]) -> list[int]:
        if not self._bounds:
            return [0] * len(user_ids)
        return [bisect_right(self._bounds, text_key(f"{self._salt}\0{user_id}")) for user_id in user_ids]


def _overlay(slates: SlatesConfig, variant: Variant) -> SlatesConfig:
    changes = variant.model_dump(exclude_unset=True, exclude={"share"})
    return slates.model_copy(update=changes | {"weights": slates.weights | changes.get("weights", {})})
