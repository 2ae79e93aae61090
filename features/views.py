"""The features that Feast serves, and their stored form: Feast's `Value` protobuf, written by the column.

Protobuf readers accept a varint padded to a fixed width, so every number's bytes can come from numpy.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from slatewise.features.compiled import Array
from slatewise.features.intents import TOP_INTENTS
from slatewise.features.profile import CONTEXT_FEATURES, DIVERSITY_FEATURES, INTEGER_FEATURES, SESSION_FEATURES

Kind = Literal["int", "float", "string", "strings", "floats", "bytes"]
LENGTH_PRIORS = ("short_visit", "medium_visit", "long_visit")


def _numbers(names: Sequence[str]) -> dict[str, Kind]:
    return {name: "int" if name in INTEGER_FEATURES else "float" for name in names}


_PRIORS: dict[str, Kind] = _numbers(("exploration", *LENGTH_PRIORS)) | {"model_version": "string"}
_TOPS: dict[str, Kind] = {
    "top_topics": "strings",
    "top_topic_probabilities": "floats",
    "top_creators": "strings",
    "top_creator_probabilities": "floats",
}

#: View to feature to kind. Feature names are distinct across views.
LIVE_VIEWS = {
    "user_session": _numbers(SESSION_FEATURES),
    "user_diversity": _numbers(DIVERSITY_FEATURES),
    "user_intents": _PRIORS | _TOPS,
}
#: Backed by the feature log, and apart from the live views so that materializing cannot overwrite those.
LOGGED_VIEWS = {
    "user_session_logged": LIVE_VIEWS["user_session"],
    "user_diversity_logged": LIVE_VIEWS["user_diversity"],
    "user_intents_logged": _PRIORS,
    "user_context_logged": _numbers(CONTEXT_FEATURES),
}
STATE_VIEW = "user_state"
STATE_FEATURES: dict[str, Kind] = {"version": "bytes", "state": "bytes"}

#: One user's live features, less the model's version. Intents are catalogue numbers, padded with -1.
LIVE_ROW = np.dtype(
    [(name, "f8") for name in (*SESSION_FEATURES, *DIVERSITY_FEATURES, "exploration", *LENGTH_PRIORS)]
    + [(name, "i4" if kind == "strings" else "f8", TOP_INTENTS) for name, kind in _TOPS.items()]
)

# Each is a field number of `Value`, shifted, with its wire type. A list's own field has the tag of _BYTES.
_BYTES, _STRING, _INT64, _DOUBLE, _STRING_LIST, _DOUBLE_LIST = 0x0A, 0x12, 0x20, 0x29, 0x62, 0x7A
_SECONDS = 0x08
_NULL = b""


def _delimited(tag: int, body: bytes) -> bytes:
    size = len(body)
    return bytes((tag, size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14)) + body


def encode_bytes(value: bytes) -> bytes:
    """An empty value is stored as no value."""
    return value and _delimited(_BYTES, value)


def decode_bytes(stored: bytes) -> bytes:
    """The inverse of `encode_bytes`, and of the shorter form that Feast itself would write."""
    start = 2
    while start <= len(stored) and stored[start - 1] & 0x80:
        start += 1
    return stored[start:]


def _split(table: Array) -> list[bytes]:
    rows: list[bytes] = table.view(f"V{table.shape[1]}").ravel().tolist()
    return rows


def encode_timestamps(seconds: Array) -> list[bytes]:
    """As protobuf's own `Timestamp`, which Feast keeps beside each view's values in Redis."""
    return _encode_numbers(seconds, "int", _SECONDS)


def _encode_numbers(values: Array, kind: Kind, integer_tag: int = _INT64) -> list[bytes]:
    missing = np.isnan(values)
    if kind == "float":
        table = np.full((len(values), 9), _DOUBLE, np.uint8)
        table[:, 1:] = values.astype("<f8")[:, None].view(np.uint8)
    else:
        bits = np.where(missing, 0, values).astype(np.int64).view(np.uint64)
        groups = max(-(-int(bits.max(initial=0)).bit_length() // 7), 1)
        table = np.full((len(values), 1 + groups), integer_tag, np.uint8)
        table[:, 1:] = bits[:, None] >> np.arange(0, 7 * groups, 7, dtype=np.uint64) & 0x7F
        table[:, 1:-1] |= 0x80
    column = _split(table)
    for row in np.flatnonzero(missing).tolist():
        column[row] = _NULL
    return column


def _encode_probabilities(values: Array) -> list[bytes]:
    sizes = 8 * (values >= 0).sum(axis=1)
    table = np.empty((len(values), 4 + 8 * TOP_INTENTS), np.uint8)
    table[:, 0], table[:, 1], table[:, 2], table[:, 3] = _DOUBLE_LIST, sizes + 2, _BYTES, sizes
    table[:, 4:] = values.astype("<f8").view(np.uint8)
    return [row[: 4 + size] for row, size in zip(_split(table), sizes.tolist(), strict=True)]


def _encode_names(intents: Array, intent_names: Sequence[str]) -> list[bytes]:
    distinct, places = np.unique(intents, return_inverse=True)
    entries = [encode_bytes(intent_names[intent].encode()) if intent >= 0 else b"" for intent in distinct.tolist()]
    rows = np.array(entries, object)[places.reshape(intents.shape)].tolist()
    return [_delimited(_STRING_LIST, b"".join(row)) for row in rows]


class LiveFeatures(NamedTuple):
    """Several users' features of LIVE_VIEWS."""

    rows: Array  # LIVE_ROW[users]
    model_versions: Sequence[str]
    intent_names: Sequence[str]

    @property
    def seconds(self) -> Array:
        """Each row's time for Feast, in epoch seconds."""
        seconds: Array = (self.rows["last_event_ms"] // 1000).astype(np.int64)
        return seconds

    def columns(self) -> list[list[bytes]]:
        """The stored values of each feature, in order."""
        return [self._encode(name, kind) for features in LIVE_VIEWS.values() for name, kind in features.items()]

    def of_user(self, user: int) -> dict[str, dict[str, Any]]:
        """View to feature to value, as Feast would give them."""
        return {
            view: {name: self._value(user, name, kind) for name, kind in features.items()}
            for view, features in LIVE_VIEWS.items()
        }

    def _encode(self, name: str, kind: Kind) -> list[bytes]:
        if kind == "string":
            encoded = {version: _delimited(_STRING, version.encode()) for version in set(self.model_versions)}
            return [encoded[version] for version in self.model_versions]
        if kind == "strings":
            return _encode_names(self.rows[name], self.intent_names)
        return _encode_probabilities(self.rows[name]) if kind == "floats" else _encode_numbers(self.rows[name], kind)

    def _value(self, user: int, name: str, kind: Kind) -> object:
        if kind == "string":
            return self.model_versions[user]
        value = self.rows[name][user].tolist()
        if kind in ("strings", "floats"):
            return [self.intent_names[entry] if kind == "strings" else entry for entry in value if entry >= 0]
        return None if math.isnan(value) else int(value) if kind == "int" else value
