"""The messages on the topics and in recordings. docs/messages.md explains them."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, model_validator

MAX_MESSAGE_BYTES = 1 << 20
MAX_CANDIDATES = 10_000
MAX_SLATE_SIZE = 500
MAX_ID_LENGTH = 256
MAX_TOPICS = 256
MAX_SECONDS = 1e9
MAX_AHEAD_MS = 24 * 3600 * 1000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_ms(moment: datetime) -> int:
    """Epoch milliseconds. A time with no zone is UTC."""
    return round((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000)


def from_ms(time_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=time_ms)


def _digits(number: int) -> str:
    if len(digits := str(number)) > MAX_ID_LENGTH:
        raise ValueError(f"should have at most {MAX_ID_LENGTH} characters")
    return digits


_Digits = Annotated[StrictInt, AfterValidator(_digits)]
_IN_ORDER = Field(union_mode="left_to_right")
_Text = Annotated[str, Field(max_length=MAX_ID_LENGTH)]

if TYPE_CHECKING:  # once validated, an id is always a string
    Id = str
    Label = str
    Title = str
else:
    Id = Annotated[Annotated[_Text, Field(min_length=1)] | _Digits, _IN_ORDER]
    #: An id that may be left blank, which is the same as absent.
    Label = Annotated[_Text | _Digits, _IN_ORDER]
    Title = Annotated[str | _Digits, _IN_ORDER]
UtcOffset = Annotated[int, Field(ge=-18 * 60, le=18 * 60)]
Position = Annotated[int, Field(ge=1, le=MAX_SLATE_SIZE)]


class Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    slatewise_format: Literal[1] | None = None
    """The version of this message format. Absent means 1."""


class Item(Message):
    """What is known about an item. The latest message for an id replaces the earlier ones."""

    type: Literal["item"]
    item_id: Id
    creator_id: Label | None = None
    topics: Annotated[list[Label | None], Field(max_length=MAX_TOPICS, fail_fast=True)] | None = None
    duration_s: Annotated[float, Field(le=MAX_SECONDS)] | None = None
    """Zero or less means unknown."""
    title: Title | None = None
    attributes: dict[str, Any] | None = None
    deleted: bool | None = None


class Watch(Message):
    """A user played an item, for however long."""

    type: Literal["watch"]
    user_id: Id
    item_id: Id
    timestamp: datetime
    watch_s: Annotated[float, Field(ge=0, le=MAX_SECONDS)] | None = None
    consumed: bool | None = None
    """Overrides the rule that tells a consumed watch from a skip."""
    event_id: Label | None = None
    playback_id: Label | None = None
    """Heartbeats that share this are one watch."""
    slate_id: Label | None = None
    """The slate that the item was shown on."""
    utc_offset_minutes: UtcOffset | None = None


class Request(Message):
    """A call for a slate, with or without candidates from the caller's own ranker."""

    type: Literal["request"]
    user_id: Id
    timestamp: datetime
    request_id: Label | None = None
    item_ids: Annotated[list[Id], Field(max_length=MAX_CANDIDATES, fail_fast=True)] | None = None
    """Candidates: best first, unless `scores` is given."""
    scores: Annotated[list[float], Field(max_length=MAX_CANDIDATES, fail_fast=True)] | None = None
    size: Annotated[int, Field(ge=0, le=MAX_SLATE_SIZE)] | None = None
    exclude: Annotated[list[Id], Field(fail_fast=True)] | None = None
    pins: Annotated[dict[_Text, Position], Field(max_length=MAX_SLATE_SIZE)] | None = None
    """Item id to its position on the slate, from 1."""
    explain: bool | None = None
    context: Any = None
    """Any JSON value, echoed on the slate."""
    utc_offset_minutes: UtcOffset | None = None

    @model_validator(mode="after")
    def _check_parallel_lists(self) -> Self:
        if self.scores is not None and len(self.scores) != len(self.item_ids or ()):
            raise ValueError(f"scores has {len(self.scores)} entries but item_ids has {len(self.item_ids or ())}")
        return self


class Forget(Message):
    """Erase a user."""

    type: Literal["forget"]
    user_id: Id
    timestamp: datetime


class Placement(BaseModel):
    """Why an item is where it is."""

    item_id: str
    original_rank: int
    """The item's place among the candidates by score, from 1."""
    intents: dict[str, list[str]]
    """Family to the intents that the item serves."""
    beliefs: dict[str, dict[str, float]]
    """Family to the weight on each of those intents when the item was chosen."""
    pinned: bool | None = None


class Slate(BaseModel):
    """An ordered page of items for one user."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    type: Literal["slate"]
    slate_id: str
    user_id: str
    timestamp: datetime
    """The time of the event that caused it."""
    sequence: int
    """How many of the user's consumed watches it reflects."""
    trigger: Literal["watch", "request"]
    item_ids: list[str]
    source: Literal["request", "model", "catalog"]
    model_version: str
    priors: dict[str, dict[str, float]]
    """Family to its likeliest intents, with their probabilities."""
    diversity_score: float
    variant: str | None = None
    """The experiment variant that the user is in."""
    context: Any = None
    error: str | None = None
    explanation: list[Placement] | None = None


Event = Watch | Request | Forget
Incoming = Item | Event


def to_line(message: Incoming) -> bytes:
    """A message as a recording holds it, less the line's end."""
    return message.__pydantic_serializer__.to_json(message, exclude_none=True)
