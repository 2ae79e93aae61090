"""Streaming features and intent-diversified slates, on Kafka and Feast.

The public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slatewise.api import Replayed, replay
    from slatewise.features.errors import SlatewiseError
    from slatewise.features.messages import Slate

__all__ = ["Replayed", "Slate", "SlatewiseError", "replay"]
_MODULES = {"Replayed": "api", "replay": "api", "Slate": "features.messages", "SlatewiseError": "features.errors"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
