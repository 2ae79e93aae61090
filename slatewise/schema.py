"""JSON Schema for the messages, generated from their models."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from slatewise.features.errors import SlatewiseError
from slatewise.features.mapping import MODELS
from slatewise.features.messages import Incoming, Slate

TYPES: dict[str, type[BaseModel]] = {**MODELS, "slate": Slate}
#: Not the format "date-time", which demands a zone and seconds.
_TIME_AS_TEXT = r"^(\d{4}-\d\d-\d\d([Tt _]\d\d:\d\d.*)?|[-+]?\d+(\.\d*)?)$"


class _Generator(GenerateJsonSchema):
    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return {
            "anyOf": [
                {"type": "string", "pattern": _TIME_AS_TEXT, "description": "ISO 8601; UTC if it has no zone"},
                {"type": "number", "description": "Epoch seconds or milliseconds"},
            ]
        }


def message_schema(message_type: str | None = None) -> dict[str, Any]:
    """The schema of one type of message, or of any message."""
    adapter: TypeAdapter[Any]
    if message_type is None:
        adapter = TypeAdapter(Annotated[Incoming | Slate, Field(discriminator="type", title="Message")])
    elif message_type in TYPES:
        adapter = TypeAdapter(TYPES[message_type])
    else:
        raise SlatewiseError(f"there is no message type {message_type!r}; the types are: {', '.join(TYPES)}")
    schema = adapter.json_schema(schema_generator=_Generator)
    schema.pop("discriminator", None)  # OpenAPI's keyword, which strict validators refuse
    return {"$schema": _Generator.schema_dialect, **schema}
