"""Gives any project that has Slatewise installed the fixture `slatewise_replay`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from slatewise.api import Replayed


@pytest.fixture(scope="session")
def slatewise_replay() -> "Callable[..., Replayed]":
    """`slatewise.replay`: messages or a recording in, slates and features out. Each call starts afresh."""
    from slatewise.api import replay

    return replay
