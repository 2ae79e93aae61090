"""From a record of someone else's shape to one of our messages. Sources and `import` both use it."""

import logging
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from slatewise.features.config import Config
from slatewise.features.decoding import INCOMING, explain_invalid
from slatewise.features.errors import DeadLetterError
from slatewise.features.messages import Forget, Incoming, Item, Message, Request, Watch
from slatewise.features.paths import Record, compile_path, describe_paths
from slatewise.features.units import UNITS_BY_FIELD, Converter, list_converter, unit_converter

log = logging.getLogger(__name__)

MessageType = Literal["item", "watch", "request", "forget"]
MODELS: dict[str, type[Message]] = {"item": Item, "watch": Watch, "request": Request, "forget": Forget}
LIST_FIELDS = ("topics", "item_ids", "scores", "exclude")
ATTRIBUTE = "attributes."

_UNMATCHED_BEFORE_WARNING = 100
_validate: Callable[[Record], Incoming] = INCOMING.validator.validate_python


def _dotted(table: Any) -> Any:
    """TOML reads the key `a.b` as a table within a table: join such keys again."""
    if not isinstance(table, dict):
        return table
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": leaf for inner, leaf in _dotted(value).items()})
        else:
            flat[key] = value
    return flat


_Names = Annotated[dict[str, Annotated[str, Field(min_length=1)]], BeforeValidator(_dotted)]
_Scalar = bool | int | float | str
_Allowed = _Scalar | Annotated[tuple[_Scalar, ...], Field(min_length=1)]


class Mapping(Config):
    type: MessageType | None = None
    """The message that every record becomes. Unset: each record names its own, in `type`."""
    fields: _Names = Field(default_factory=dict)
    """Our field, or `attributes.NAME`, to a dotted path. Other fields are read under their own names."""
    units: _Names = Field(default_factory=dict)
    """Our field to the unit that the records use, such as `watch_s = "ms"`."""
    separators: _Names = Field(default_factory=dict)
    """A list field to the text between its entries, such as `topics = "|"`."""
    filter: Annotated[dict[str, _Allowed], BeforeValidator(_dotted)] = Field(default_factory=dict)
    """A dotted path to its allowed value or values. Other records are passed over."""

    @property
    def targets(self) -> list[str]:
        """The fields that are read from a record."""
        models = [MODELS[self.type]] if self.type else MODELS.values()
        names = dict.fromkeys(name for model in models for name in model.model_fields)
        del names["slatewise_format"]
        if self.type:
            del names["type"]
        if "attributes" in names:
            names.update(dict.fromkeys(name for name in self.fields if name.startswith(ATTRIBUTE)))
        return list(names)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        targets = self.targets
        lists = [name for name in targets if name in LIST_FIELDS or name.startswith(ATTRIBUTE)]
        measured = [name for name in targets if name in UNITS_BY_FIELD]
        for section, known in (("fields", targets), ("units", measured), ("separators", lists)):
            for name in getattr(self, section):
                if name not in known:
                    choices = ", ".join(known) or "none"
                    raise ValueError(f"{section} cannot name {name!r} here; the choices are: {choices}")
        for name, unit in self.units.items():
            if unit not in UNITS_BY_FIELD[name]:
                raise ValueError(f"the unit of {name} must be one of: {', '.join(UNITS_BY_FIELD[name])}")
        return self


def _spelling(value: Any) -> str:
    """Filters compare spellings, so that 3 matches "3", and true matches "true" but not 1."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class _Condition:
    """One entry of a filter."""

    def __init__(self, path: str, allowed: _Allowed) -> None:
        self.path = path
        self._read = compile_path(path)
        self._allowed = frozenset(map(_spelling, allowed if isinstance(allowed, tuple) else [allowed]))
        self._path_seen = self._ever_met = False
        self._misses = 0

    def holds(self, record: Record) -> bool:
        value = self._read(record)
        if type(value) is str:
            met = value in self._allowed
        elif value is None:
            # Mixed topics have records without the path. But until one has it, it may well be misspelt.
            if not self._path_seen:
                reason = f"the filter's path {self.path!r} is missing; {describe_paths(record)}"
                raise DeadLetterError("mapping", reason)
            met = False
        else:
            met = not self._allowed.isdisjoint(map(_spelling, value if isinstance(value, list) else [value]))
        if not self._ever_met:
            self._note(met)
        return met

    def _note(self, met: bool) -> None:
        self._path_seen, self._ever_met = True, met
        self._misses += not met
        if not met and self._misses == _UNMATCHED_BEFORE_WARNING:
            log.warning(
                "The filter has passed none of the first %d records: %r is never one of %s",
                self._misses,
                self.path,
                sorted(self._allowed),
            )


class Mapper:
    """A mapping, compiled once. `apply` runs for every event."""

    def __init__(self, mapping: Mapping) -> None:
        self._type = mapping.type
        self._paths = {name: mapping.fields.get(name, name) for name in mapping.targets}
        self._conditions = [_Condition(path, allowed) for path, allowed in mapping.filter.items()]
        self._flat = [(name, path) for name, path in self._paths.items() if "." not in path]
        self._nested = [(name, compile_path(path)) for name, path in self._paths.items() if "." in path]
        self._attributes = [name for name in self._paths if name.startswith(ATTRIBUTE)]
        self._converters: list[tuple[str, Converter]] = [
            *((name, unit_converter(name, unit)) for name, unit in mapping.units.items()),
            *(
                (name, list_converter(mapping.separators.get(name)))
                for name in self._paths
                if name in LIST_FIELDS or name in mapping.separators
            ),
        ]

    def apply(self, record: Record) -> Incoming | None:
        """The record's message, or None if the filter passes it over. Raises DeadLetterError."""
        for condition in self._conditions:
            if not condition.holds(record):
                return None
        values: Record = {"type": self._type}
        for name, key in self._flat:
            if key in record and (value := record[key]) is not None:
                values[name] = value
        for name, read in self._nested:
            if (value := read(record)) is not None:
                values[name] = value
        for name, convert in self._converters:
            if name in values:
                values[name] = convert(values[name])
        if self._attributes:
            self._gather_attributes(values)
        try:
            return _validate(values)
        except ValidationError as error:
            refusal = self._explain(error, record, values)
            refusal.fields = values  # so that a refused request can still be answered
            raise refusal from None

    def _gather_attributes(self, values: Record) -> None:
        named = {name.removeprefix(ATTRIBUTE): values[name] for name in self._attributes if name in values}
        if named:
            whole = values.get("attributes")
            values["attributes"] = whole | named if isinstance(whole, dict) else named

    def _explain(self, error: ValidationError, record: Record, values: Record) -> DeadLetterError:
        problems = error.errors(include_url=False, include_input=False)
        missing = [str(problem["loc"][-1]) for problem in problems if problem["type"] == "missing"]
        if values["type"] is None:
            missing = ["type"]
        if not missing:
            return explain_invalid(error)
        reasons = [f"{name}: the path {self._paths[name]!r} is missing" for name in missing]
        return DeadLetterError("mapping", "; ".join([*reasons, describe_paths(record)]))
