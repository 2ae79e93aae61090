"""The base of every settings section."""

from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pytimeparse2 import parse as parse_seconds


def _read_duration(value: object) -> object:
    seconds = parse_seconds(value) if isinstance(value, str) else None
    return value if seconds is None else seconds


#: Seconds, or text such as `6h`, `30 days` or `PT6H`.
Duration = Annotated[timedelta, BeforeValidator(_read_duration)]


class Config(BaseModel):
    """Frozen, and strict about unknown keys. Errors leave the input out, since it may be a secret."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, use_attribute_docstrings=True
    )
