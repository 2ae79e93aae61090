"""Intent families, and the intents that exist whatever the catalogue holds."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from slatewise.features.config import Config

BUILT_IN_FAMILIES = ("exploration", "creator", "visit_length", "topic", "reach")
EXPLORATION, CREATOR, VISIT_LENGTH, TOPIC, REACH = range(5)
MAX_FAMILIES = 13
#: How many of a family's likeliest intents are kept.
TOP_INTENTS = 5

#: Items from the most watched of late to the least, in tiers that each draw this share of all viewing.
REACH_SHARES = {"blockbuster": 0.05, "hit": 0.07, "popular": 0.13, "known": 0.2, "niche": 0.25, "obscure": 0.3}

#: (family, name) of the intents numbered from 0. Creators, topics and attribute values follow them.
FIXED_INTENTS = (
    (EXPLORATION, "explore"),
    (EXPLORATION, "familiar"),
    (VISIT_LENGTH, "short"),
    (VISIT_LENGTH, "medium"),
    (VISIT_LENGTH, "long"),
    (CREATOR, "another"),
    *((REACH, name) for name in REACH_SHARES),
)
EXPLORE, FAMILIAR, SHORT, MEDIUM, LONG, ANOTHER_CREATOR, WIDEST_REACH = range(7)

#: A history is summed four ways, from "the last watch or two" to "all alike": each watch weighs this much
#: of the next one. Priors mix these four with an intent's share of the catalogue and of all viewing.
DECAYS = (0.25, 0.8, 0.96, 1.0)
HORIZONS = len(DECAYS)
LAST, RECENT, SLOW, FLAT, CATALOG_SHARE, POPULARITY = range(6)
COMPONENTS = 6


class IntentsConfig(Config):
    custom: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), max_length=MAX_FAMILIES - len(BUILT_IN_FAMILIES)
    )
    """Item attributes whose values form intent families of their own, such as `["language"]`."""
    length_cuts_s: tuple[PositiveFloat, PositiveFloat] | None = None
    """The longest short item and the longest medium one. Unset: the catalogue's terciles."""

    @property
    def families(self) -> tuple[str, ...]:
        return BUILT_IN_FAMILIES + self.custom

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.families)) < len(self.families):
            raise ValueError(f"custom families must differ from each other and from {BUILT_IN_FAMILIES}")
        if self.length_cuts_s and self.length_cuts_s[0] > self.length_cuts_s[1]:
            raise ValueError("length_cuts_s must rise")
        return self
