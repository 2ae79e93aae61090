"""The base of every settings section."""

from pydantic import BaseModel, ConfigDict


class Config(BaseModel):
    """Frozen, and strict about unknown keys. Errors leave the input out, since it may be a secret."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )
