"""Stable 64-bit keys for ids, and a hash table of them for compiled code.

Stored state and models hold these keys, so the hash functions are part of those formats.
"""

from collections.abc import Sequence

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from slatewise.features.compiled import Array, inlined, kernel, step

#: No id has this key. It marks an empty slot, or a field that was not given.
NO_KEY = 0

_QUOTE, _BACKSLASH = b'"\\'


def text_key(text: str) -> int:
    """A positive key for one string."""
    return (xxh3_64_intdigest(text.encode()) >> 1) or 1


def id_keys(ids: Sequence[str]) -> Array:
    """The keys of many item ids or intent names, as i8[ids]. One JSON array is their fastest way in."""
    return read_ids(np.frombuffer(orjson.dumps(ids), np.uint8), len(ids))[0]


@step
def scramble(value: int) -> int:
    """SplitMix64's finaliser, less the sign bit."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return max(int(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))), 1)


@kernel
def read_ids(text: Array, count: int) -> tuple[Array, Array]:
    """The keys i8[count] of the strings in orjson's arrays, u1[...] end to end, and their places i4[count, 2].

    A key is FNV-1a over the string as it is spelled there. A place takes in the quotes.
    """
    keys, places = np.empty(count, np.int64), np.empty((count, 2), np.int32)
    at, one = np.uint64(0), np.uint64(1)
    for index in range(count):
        while text[at] != _QUOTE:
            at += one
        places[index, 0], at = at, at + one
        state, escaped = np.uint64(0xCBF29CE484222325), False
        while escaped or text[at] != _QUOTE:
            escaped = not escaped and text[at] == _BACKSLASH
            state = (state ^ np.uint64(text[at])) * np.uint64(0x100000001B3)
            at += one
        at += one
        keys[index], places[index, 1] = scramble(int(np.int64(state))), at
    return keys, places


@step
def table_mask(entries: int) -> int:
    """One less than the number of slots that a table needs to stay under half full."""
    slots = 16
    while slots <= 2 * entries:
        slots *= 2
    return slots - 1


@inlined
def find_slot(table: Array, mask: int, key: int) -> int:
    """The slot of `table[: mask + 1]` that holds the key, or the empty one where it belongs."""
    slot = key & mask
    while table[slot] != key and table[slot] != NO_KEY:
        slot = (slot + 1) & mask
    return slot


@inlined
def add_key(table: Array, mask: int, key: int) -> bool:
    """Add a key to a set. Returns whether it is new."""
    slot = find_slot(table, mask, key)
    is_new = table[slot] == NO_KEY
    table[slot] = key
    return bool(is_new)


@step
def clear_table(table: Array, entries: int) -> int:
    """Empty as much of a table as that many entries need, and return its mask."""
    mask = table_mask(entries)
    for slot in range(mask + 1):
        table[slot] = NO_KEY
    return mask


def look_up(sorted_keys: Array, keys: Array) -> Array:
    """Where each key is in `sorted_keys`, or -1, as i4 in the shape of `keys`."""
    if not len(sorted_keys):
        return np.full(keys.shape, -1, np.int32)
    places = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[places] == keys, places, -1).astype(np.int32)
