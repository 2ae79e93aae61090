"""From a record's bytes to a message, or to the reason why it is none."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import from_json
from xxhash import xxh3_64_hexdigest

from slatewise.features.errors import DeadLetterError
from slatewise.features.messages import MAX_ID_LENGTH, MAX_MESSAGE_BYTES, Incoming, Request, from_ms

#: Raises DeadLetterError for a bad record, and returns None for one that is filtered out.
Decoder = Callable[[bytes], Incoming | None]

INCOMING: TypeAdapter[Incoming] = TypeAdapter(
    # Candidates are mostly new strings, so looking each up in a cache costs more than it saves.
    Annotated[Incoming, Field(discriminator="type")],
    config=ConfigDict(cache_strings="keys"),
)
_validate_json: Callable[[bytes], Incoming] = INCOMING.validator.validate_json

#: A Schema Registry frame: a zero byte, then the schema's id.
FRAME_BYTES = 5
_MESSAGE_TYPES = "item, watch, request or forget"


def check_size(raw: bytes) -> None:
    if len(raw) > MAX_MESSAGE_BYTES:
        raise DeadLetterError("limit", f"the message has {len(raw):,} bytes; the limit is 1 MiB")


def unframe_json(raw: bytes) -> bytes:
    """The JSON of a record, without the Schema Registry frame that it may have."""
    if raw[:1] != b"\0":
        return raw
    if not raw[FRAME_BYTES:].lstrip().startswith(b"{"):
        raise DeadLetterError(
            "format",
            "the payload is Schema Registry framed and not JSON (Avro or Protobuf): "
            "give its topic a [[sources]] entry with a format or a decoder",
        )
    return raw[FRAME_BYTES:]


def decode(raw: bytes) -> Incoming:
    """Read one of Slatewise's own messages."""
    check_size(raw)
    try:
        return _validate_json(unframe_json(raw))
    except ValidationError as error:
        raise explain_invalid(error) from None


def explain_invalid(error: ValidationError) -> DeadLetterError:
    """Name the first faulty fields and what is wrong with each, without quoting their values."""
    problems: dict[str, str] = {}
    kind = "invalid"
    for problem in error.errors(include_url=False, include_input=False)[:6]:
        code, text = problem["type"], problem["msg"].removeprefix("Value error, ")
        if code == "json_invalid":
            return DeadLetterError("json", text)
        if code.startswith("union_tag"):
            missing = "is required: " if code == "union_tag_not_found" else "must be "
            return DeadLetterError("invalid", f"type: {missing}{_MESSAGE_TYPES}")
        if code.endswith("too_long") or code == "less_than_equal":
            kind = "limit"
        # The first part is the message's type, and the members of a union add their own names at the end.
        field, *inner = problem["loc"][1:] or ("",)
        path = f"{field}{''.join(f'[{part}]' for part in inner if isinstance(part, int))}"
        if code == "string_type":
            text = f"must be a string or an integer, of at most {MAX_ID_LENGTH} characters"
        problems.setdefault(path, "is required" if code == "missing" else text)
    return DeadLetterError(kind, "; ".join(f"{path}: {text}".lstrip(": ") for path, text in problems.items()))


def identify_request(record: dict[str, Any] | bytes, raw: bytes, arrival_ms: int) -> Request | None:
    """For a refused record that is some user's request, an empty request that stands in for it."""
    if isinstance(record, bytes):
        try:
            record = from_json(unframe_json(record[:MAX_MESSAGE_BYTES]), allow_partial=True)
        except (ValueError, DeadLetterError):
            return None
    if not isinstance(record, dict) or record.get("type") != "request":
        return None
    fields: dict[str, Any] = {"type": "request", "user_id": record.get("user_id"), "item_ids": []}
    fields |= {"timestamp": from_ms(arrival_ms), "request_id": xxh3_64_hexdigest(raw)}
    request = None
    # Each field that is valid by itself is kept.
    for name in ("user_id", "timestamp", "request_id", "context"):
        if record.get(name) not in (None, ""):
            with suppress(ValidationError):
                request = Request.model_validate(fields | {name: record[name]})
                fields[name] = record[name]
    return request
