"""What a user may say about their tables, and the presets that say it for public data sets."""

from dataclasses import dataclass, field
from typing import Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, model_validator

from slatewise.features.config import Config
from slatewise.features.mapping import Mapping
from slatewise.features.messages import UtcOffset

Kind = Literal["watch", "item"]
#: A field's name may start with one of these, to mean that table only.
SCOPES: dict[Kind, str] = {"watch": "watches.", "item": "items."}
KNOWN_FIELDS = {kind: Mapping(type=kind).targets for kind in SCOPES}


@dataclass(frozen=True)
class Preset:
    columns: dict[str, str]
    units: dict[str, str] = field(default_factory=dict)
    separators: dict[str, str] = field(default_factory=dict)
    utc_offset_minutes: int | None = None
    #: What the data set writes where an item has no topics.
    no_topics: str | None = None


PRESETS = {
    "kuairand": Preset(
        columns={
            "user_id": "user_id",
            "item_id": "video_id",
            "timestamp": "time_ms",
            "watch_s": "play_time_ms",
            "creator_id": "author_id",
            "duration_s": "video_duration",
            "topics": "tag",
        },
        units={"watch_s": "ms", "duration_s": "ms"},
        separators={"topics": ","},
        utc_offset_minutes=8 * 60,
    ),
    # With no watch time, every rating is a consumed watch.
    "movielens": Preset(
        columns={
            "user_id": "userId",
            "item_id": "movieId",
            "timestamp": "timestamp",
            "creator_id": "director",
            "title": "title",
            "topics": "genres",
        },
        separators={"topics": "|"},
        no_topics="(no genres listed)",
    ),
}


class ImportOptions(Config):
    """The flags of `slatewise import`. Each overrides the preset."""

    preset: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    units: dict[str, str] = Field(default_factory=dict)
    separators: dict[str, str] = Field(default_factory=dict)
    only: dict[str, list[str]] = Field(default_factory=dict)
    encoding: str | None = None
    delimiter: str | None = Field(None, pattern=r'^[^"\r\n]$')
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    date_format: str | None = None
    timezone: ZoneInfo | None = None
    utc_offset_minutes: UtcOffset | None = None
    strict: bool = False

    def by_flag(self) -> dict[str, dict[str, str]]:
        """The flags that name fields."""
        return {"--map": self.columns, "--unit": self.units, "--separator": self.separators}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.preset is not None and self.preset not in PRESETS:
            raise ValueError(f"--preset must be one of: {', '.join(PRESETS)}")
        for flag, given in self.by_flag().items():
            for name in given:
                if not any(for_table({name: ""}, kind) for kind in SCOPES):
                    known = dict.fromkeys([*KNOWN_FIELDS["watch"], *KNOWN_FIELDS["item"], "attributes.NAME"])
                    raise ValueError(f"{flag} names no field: {name!r}. The fields are: {', '.join(known)}")
        return self


def for_table(by_field: dict[str, str], kind: Kind) -> dict[str, str]:
    """The entries that concern one table. One that names the table overrides one that does not."""
    scope, known = SCOPES[kind], KNOWN_FIELDS[kind]
    scoped = {name.removeprefix(scope): value for name, value in by_field.items() if name.startswith(scope)}
    return {name: value for name, value in (by_field | scoped).items() if name.partition(".")[0] in known}
