"""Topics that keep their own shape: the `[[sources]]` settings, and the decoders made from them."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json, to_json

from slatewise.features.avro import AvroReader, RegistryConfig
from slatewise.features.decoding import Decoder, check_size, unframe_json
from slatewise.features.errors import DeadLetterError, RewindError, SlatewiseError
from slatewise.features.mapping import Mapper, Mapping
from slatewise.features.messages import Incoming

#: From a record's bytes to JSON values. None passes the record over.
_Parser = Callable[[bytes], Any]


class SourceConfig(Mapping):
    """One `[[sources]]` entry. docs/sources.md has examples."""

    topic: str = Field(min_length=1)
    """The Kafka topic to read."""
    format: Literal["json", "avro"] = "json"
    """How the records are encoded. Avro needs `registry`, and the `avro` extra."""
    registry: RegistryConfig | None = None
    """The Schema Registry that holds the Avro schemas."""
    decoder: str | None = Field(None, pattern=r"^[\w.]+:[\w.]+$")
    """`module:function`, for any other format. It takes bytes, and returns a dict, or None to skip."""

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.decoder and self.format != "json":
            raise ValueError("give a format or a decoder, not both")
        if (self.format == "avro") != (self.registry is not None):
            raise ValueError('format = "avro" and registry.url go together')
        return self


def make_decoder(source: SourceConfig) -> Decoder:
    """Its decoder also raises RewindError, while a Schema Registry fails."""
    parse, apply = _make_parser(source), Mapper(source).apply

    def decode_source(raw: bytes) -> Incoming | None:
        check_size(raw)
        record = parse(raw)
        if type(record) is dict:
            return apply(record)
        if record is None and source.decoder:
            return None
        raise DeadLetterError("invalid", f"the record must be an object, not {type(record).__name__}")

    return decode_source


def make_decoders(sources: Iterable[SourceConfig]) -> dict[str, Decoder]:
    """Topic to its decoder. Where sources share a topic, the first that gives a message has the record."""
    by_topic: dict[str, list[Decoder]] = {}
    for source in sources:
        by_topic.setdefault(source.topic, []).append(make_decoder(source))
    return {topic: first_of(decoders) for topic, decoders in by_topic.items()}


def first_of(decoders: list[Decoder]) -> Decoder:
    """Try each in turn. A record is a dead letter if one refuses it and none takes it."""
    if len(decoders) == 1:
        return decoders[0]

    def decode_first(raw: bytes) -> Incoming | None:
        refusal = None
        for decoder in decoders:
            try:
                if (message := decoder(raw)) is not None:
                    return message
            except DeadLetterError as error:
                refusal = refusal or error
        if refusal:
            raise refusal
        return None

    return decode_first


def _make_parser(source: SourceConfig) -> _Parser:
    if source.decoder:
        return _guarded(_load_function(source.decoder), f"the decoder {source.decoder}")
    if source.registry:
        return _guarded(AvroReader(source.registry).read, "reading Avro")
    return parse_json


def parse_json(raw: bytes) -> Any:
    try:
        return from_json(unframe_json(raw))
    except ValueError as error:
        raise DeadLetterError("json", f"Invalid JSON: {error}") from None


def as_json_values(record: Any) -> Any:
    """Spell dates, decimals and bytes as JSON would, and hold nesting to JSON's limit."""
    return from_json(to_json(record, bytes_mode="base64"))


def _load_function(name: str) -> _Parser:
    try:
        function: _Parser = pkgutil.resolve_name(name)
    except Exception as error:
        advice = "its module must be installed, or on PYTHONPATH"
        raise SlatewiseError(f"cannot load the decoder {name} ({advice}): {error}") from error
    if not callable(function):
        raise SlatewiseError(f"the decoder {name} is not a function")
    return function


def _guarded(parse: _Parser, name: str) -> _Parser:
    def parse_guarded(raw: bytes) -> Any:
        try:
            return as_json_values(parse(raw))
        except (DeadLetterError, RewindError):
            raise
        except Exception as error:
            # Only the type: the text of someone else's error may quote the record, or a secret.
            raise DeadLetterError("format", f"{name} failed with {type(error).__name__}") from None

    return parse_guarded
