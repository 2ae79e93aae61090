"""Settings from `slatewise.toml`, then `SLATEWISE_` variables, then flags: the later wins."""

import os
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from slatewise.features.errors import SlatewiseError
from slatewise.workers.settings import Settings

DEFAULT_FILE = Path("slatewise.toml")
PREFIX = "SLATEWISE_"
FILE_VARIABLE = f"{PREFIX}CONFIG"
_KUBERNETES = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_|^SLATEWISE_((WORKER|TRAINER|METRICS)_)?PORT$")


class _Variables(Settings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True)


def load_settings(file: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """`overrides` may have dotted keys, and None for a flag that was not given."""
    file = file or (Path(os.environ[FILE_VARIABLE]) if os.environ.get(FILE_VARIABLE) else None)
    values = _read_file(file or DEFAULT_FILE) if file or DEFAULT_FILE.exists() else {}
    return make_settings(_merge(values, _read_variables()), overrides)


def make_settings(
    values: Mapping[str, Any] | Settings | None = None, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """Settings from these values alone."""
    if isinstance(values, Settings):
        values = values.model_dump(exclude_unset=True)
    try:
        return Settings.model_validate(_merge(_nest(values or {}), _nest(overrides or {})))
    except ValidationError as error:
        raise SlatewiseError("\n".join(map(_describe, error.errors(include_input=False)))) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SlatewiseError(f"cannot read the settings file {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise SlatewiseError(f"{path} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SlatewiseError(f"{path} is not valid TOML: {error}") from None


def _read_variables() -> dict[str, Any]:
    for name in os.environ:
        section = name.removeprefix(PREFIX).partition("__")[0].lower()
        is_ours = name.startswith(PREFIX) and name != FILE_VARIABLE and not section.startswith("test_")
        # Kubernetes adds SLATEWISE_SERVICE_HOST and the like for a service with our name.
        if is_ours and section not in Settings.model_fields and not _KUBERNETES.search(name):
            raise SlatewiseError(f"{name}: there is no such setting; two underscores part a section from its key")
    try:
        return EnvSettingsSource(_Variables)()
    except SettingsError as error:
        raise SlatewiseError(f"a {PREFIX} variable that holds a list or table must be JSON: {error}") from None


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if value is not None:
            for part in reversed(key.split(".")):
                value = {part: value}
            nested = _merge(nested, value)
    return nested


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The model that a field holds, or holds several of."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def _describe(problem: Any) -> str:
    place, text = problem["loc"], problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        section: type[BaseModel] = Settings
        for part in place[:-1]:
            if part in section.model_fields:
                section = section_of(section.model_fields[part].annotation) or section
        similar = get_close_matches(str(place[-1]).lower(), section.model_fields, 1)
        text = "there is no such setting" + (f"; did you mean {similar[0]}?" if similar else "")
    return f"setting {'.'.join(map(str, place))}: {text}" if place else f"settings: {text}"
