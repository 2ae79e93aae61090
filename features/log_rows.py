"""The feature log's rows: each moment's features, and for a consumed watch its intents as labels."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from slatewise.features.compiled import Array
from slatewise.features.errors import SlatewiseError
from slatewise.features.moments import LABEL_SHARES, Moments
from slatewise.features.profile import CONTEXT_FEATURES, FEATURES, INTEGER_FEATURES, PROFILE
from slatewise.features.views import LENGTH_PRIORS

LOG_FORMAT = 1
_FORMAT_KEY = b"slatewise_format"
_PACKET_BYTES = 700_000
_TIMESTAMP = pa.timestamp("us", "UTC")

#: What the engine knows of a logged event, beside its moment.
NOTE = np.dtype(
    [
        ("row_id", "i8"),  # the same after a redelivery
        ("user_key", "i8"),
        ("item_key", "i8"),
        ("time_ms", "i8"),  # the event's own
        ("outcome", "i1"),
        ("slate_key", "i8"),  # of the slate that it got
        ("from_slate", "i8"),  # of the slate that a watch names
        *((name, "f8") for name in ("exploration", *LENGTH_PRIORS)),
    ]
)


class LogPiece(NamedTuple):
    """One batch's rows. They become a table only at a checkpoint, since a table has a high fixed cost."""

    user_ids: list[str]
    model_version: str
    notes: Array  # NOTE[rows]
    profiles: Array
    evidence: Array
    label_keys: Array
    label_shares: Array
    explored: Array


def make_piece(user_ids: list[str], model_version: str, notes: Array, moments: Moments, events: Array) -> LogPiece:
    parts = (moments.profiles, moments.evidence, moments.label_keys, moments.label_shares, moments.explored)
    return LogPiece(user_ids, model_version, notes, *(part.take(events, axis=0) for part in parts))


def to_table(pieces: Sequence[LogPiece], families: Sequence[str]) -> pa.Table:
    user_ids, versions, *arrays = zip(*pieces, strict=True)
    # Joined as bytes: numpy would compare every field of the record types, piece by piece.
    notes, profiles = (np.frombuffer(b"".join(p.data for p in part), part[0].dtype) for part in arrays[:2])
    evidence, label_keys, label_shares, explored = map(np.concatenate, arrays[2:])
    # A late watch changes the features as of the user's latest event, not as of its own time.
    moment_us = np.fmax(notes["time_ms"], profiles["last_event_ms"]).astype(np.int64) * 1000
    events_so_far = (profiles["lifetime_watches"] + profiles["lifetime_skips"]).astype(np.int64)
    columns = {
        "user_id": pa.array(chain.from_iterable(user_ids), pa.string(), size=len(notes)),
        "event_timestamp": pa.array(moment_us, _TIMESTAMP),
        # Feast breaks ties between equal event times by this column.
        "created_timestamp": pa.array(moment_us + events_so_far, _TIMESTAMP),
        "model_version": pa.array(versions).take(np.repeat(np.arange(len(pieces)), list(map(len, user_ids)))),
        "explored": explored,
    }
    columns |= {name: notes[name] for name in NOTE.names or ()}
    for name in FEATURES:
        values = profiles[name].astype(np.float32 if name in CONTEXT_FEATURES else np.float64)
        column = pa.array(values, from_pandas=True)
        columns[name] = column.cast(pa.int64()) if name in INTEGER_FEATURES else column
    for number, family in enumerate(families):
        columns[f"evidence:{family}"], columns[f"label:{family}"] = evidence[:, number], label_keys[:, number]
        if number:
            shares = label_shares[:, number].ravel()
            columns[f"shares:{family}"] = pa.FixedSizeListArray.from_arrays(shares, LABEL_SHARES)
    return pa.table(columns, metadata={_FORMAT_KEY: str(LOG_FORMAT)})


def empty_table() -> pa.Table:
    """Every column but those of the families."""
    nothing = np.empty((0, 0))
    piece = LogPiece([], "", np.empty(0, NOTE), np.empty(0, PROFILE), nothing, nothing, nothing, np.empty(0, np.int8))
    return to_table([piece], ())


def check_log_format(schema: pa.Schema, name: str) -> None:
    if int((schema.metadata or {}).get(_FORMAT_KEY, LOG_FORMAT)) > LOG_FORMAT:
        raise SlatewiseError(f"{name} is in a newer format of the feature log: upgrade Slatewise to read it")


def to_packets(table: pa.Table) -> Iterator[bytes]:
    """Arrow streams that each fit in a Kafka record."""
    if table.nbytes > _PACKET_BYTES and len(table) > 1:
        yield from to_packets(table.slice(0, len(table) // 2))
        yield from to_packets(table.slice(len(table) // 2))
        return
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    yield sink.getvalue().to_pybytes()


def from_packet(packet: bytes) -> pa.Table:
    """Raises pyarrow's ArrowException for bytes that are no packet."""
    table = pa.ipc.open_stream(packet).read_all()
    check_log_format(table.schema, "a record of the feature log topic")
    table.validate(full=True)
    if _FORMAT_KEY not in (table.schema.metadata or {}):
        raise pa.ArrowInvalid("it is an Arrow stream, but not of the feature log")
    return table
