"""What every command that reads settings shares."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from slatewise.workers.settings import Settings

_PANEL = "Settings"
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The settings file, if not slatewise.toml.", rich_help_panel=_PANEL),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as slates.gamma=0.", rich_help_panel=_PANEL),
]
DataDir = Annotated[Path | None, typer.Option(help="The setting data_dir.", rich_help_panel=_PANEL)]
Broker = Annotated[
    str | None,
    typer.Option(
        "--broker", "-b", metavar="HOST:PORT", help="The setting kafka.bootstrap_servers.", rich_help_panel=_PANEL
    ),
]
Recording = Annotated[Path, typer.Argument(help="Messages as JSON Lines, plain or .gz.")]


def _value(text: str) -> Any:
    """Lists and tables are TOML. Anything else stays text, for the setting's own type to read."""
    try:
        return tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", "{", '"')) else text
    except tomllib.TOMLDecodeError:
        return text


def settings_from(
    file: Path | None, overrides: list[str] | None, data_dir: Path | None = None, broker: str | None = None
) -> "Settings":
    """Also sets up logging."""
    from slatewise.settings import load_settings
    from slatewise.workers.logs import set_up_logging

    flags = {name: _value(text) for name, text in pairs("--set", overrides)}
    named = {"data_dir": data_dir, "kafka.bootstrap_servers": broker}
    settings = load_settings(file, flags | {name: value for name, value in named.items() if value})
    set_up_logging(settings.logging)
    return settings


def pairs(flag: str, entries: list[str] | None) -> list[tuple[str, str]]:
    parts = [entry.partition("=") for entry in entries or ()]
    for name, equals, _ in parts:
        if not equals:
            raise typer.BadParameter(f"{name!r} must be NAME=VALUE", param_hint=flag)
    return [(name.strip(), value) for name, _, value in parts]


def time_ms(flag: str, text: str | None) -> int | None:
    from datetime import datetime

    from pydantic import TypeAdapter, ValidationError

    from slatewise.features.messages import to_ms

    try:
        return None if text is None else to_ms(TypeAdapter(datetime).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is neither ISO 8601 nor an epoch time", param_hint=flag) from None


def size_of(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
