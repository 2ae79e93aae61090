"""Feast's Redis online store: one hash for each user, which all of the entity's views share.

A batch is one script call to each shard. The script says how a shard's lost writes are noticed.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import count, repeat
from typing import Any, NamedTuple

import mmh3
import msgpack
import numpy as np
from redis import Redis, RedisCluster
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.redis_client import Client, as_rewind, server_info
from slatewise.features.store import ABSENT, Naming, Stored, UserStore, Writes
from slatewise.features.views import LIVE_VIEWS, LOGGED_VIEWS, STATE_VIEW, decode_bytes, encode_bytes, encode_timestamps

_SCRIPT = files(__package__).joinpath("redis_store.lua").read_text()
#: Keeps one call, during which Redis serves nobody else, to a few milliseconds.
_USERS_PER_CALL = 256
_SCAN_PAGE = 1000


@dataclass
class _Shard:
    client: Redis
    #: A hash tag that puts a key on this shard, for as long as that slot stays there.
    tag: int
    calls_key: str
    calls: int = 0

    def call(self, operation: str, shared: object, rows: Sequence[object]) -> list[Any]:
        # Redis's MessagePack predates the binary type, and takes bytes as strings.
        packed = msgpack.packb((self.calls, operation, shared, rows), use_bin_type=False)
        with as_rewind():
            reply: Any = self.client.eval(_SCRIPT, 1, self.calls_key, packed)
        self.calls += 1
        return list(reply)


class _Mark(NamedTuple):
    """How far a shard holds a source, and the tags of all shards that were given the same mark."""

    offset: int
    tags: list[int]


class RedisStore(UserStore):
    def __init__(self, client: Client, naming: Naming, key_ttl_s: int = 0) -> None:
        """`key_ttl_s` is a joined repo's own expiry of whole entities, which each write renews."""
        self.naming = naming
        self._client, self._key_ttl_s, self._project = client, key_ttl_s, naming.project.encode()
        self._state_fields = [*self._fields({STATE_VIEW: ("version", "state")}), self._time_field(STATE_VIEW)]
        self._live_fields = [*self._fields(LIVE_VIEWS), *map(self._time_field, LIVE_VIEWS)]
        self._logged_fields = [*self._fields(LOGGED_VIEWS), *map(self._time_field, LOGGED_VIEWS)]
        self._shards: list[_Shard] = []
        self._slot_shards: list[int] = []
        self._find_shards()

    def resume(self, sources: Sequence[str]) -> dict[str, int]:
        self._find_shards()
        marks, offsets = cache(self._read_marks), {}
        for source in sources:
            # Slots may have moved since, so a shard with no mark may be new, and not emptied. The tags tell.
            if found := [marks(shard.tag)[source] for shard in self._shards if source in marks(shard.tag)]:
                copies = [marks(tag).get(source) for tag in max(found).tags]
                if all(copies):
                    offsets[source] = min(filter(None, copies)).offset
        return offsets

    def read(self, user_ids: Sequence[str], known_versions: Sequence[bytes]) -> list[Stored | None]:
        keys = self.naming.entity_keys(user_ids, self._project)
        encoded = {version: encode_bytes(version) for version in set(known_versions)}
        rows = list(zip(keys, map(encoded.get, known_versions), strict=True))
        found: list[Stored | None] = [ABSENT] * len(keys)
        for shard, places in self._route(keys):
            # Changed: number, version, state. Unchanged: minus the number. Absent: nothing.
            reply = iter(shard.call("read", self._state_fields, [rows[place] for place in places]))
            for number in reply:
                stored = Stored(decode_bytes(next(reply)), decode_bytes(next(reply))) if number > 0 else None
                found[places[abs(number) - 1]] = stored
        return found

    def write(self, writes: Writes, version: bytes) -> list[str]:
        keys = self.naming.entity_keys(writes.user_ids, self._project)
        encoded = {version: encode_bytes(version) for version in set(writes.expected)}
        columns: list[Iterable[object]] = [keys, map(encoded.get, writes.expected), map(encode_bytes, writes.states)]
        columns.append(repeat(encode_timestamps(np.array([time.time()]))[0]))
        fields, erased = self._state_fields, self._state_fields + self._live_fields + self._logged_fields
        if writes.features:
            fields, erased = self._state_fields + self._live_fields, []
            columns += [*writes.features.columns(), *[encode_timestamps(writes.features.seconds)] * len(LIVE_VIEWS)]
        rows, shared = (list(zip(*columns, strict=False)), (encode_bytes(version), fields, erased, self._key_ttl_s))
        return [
            writes.user_ids[places[number - 1]]
            for shard, places in self._route(keys)
            for number in shard.call("write", shared, [rows[place] for place in places])
        ]

    def write_offsets(self, offsets: Mapping[str, int]) -> None:
        tags = " ".join(str(shard.tag) for shard in self._shards)
        rows = [(source, f"{offset} {tags}") for source, offset in offsets.items()]
        for shard in self._shards:
            shard.call("mark", self._own_key(shard.tag, "offsets"), rows)

    def scan(self) -> Iterator[dict[str, bytes]]:
        start, end = (re.sub(rb"[][*?\\]", rb"\\\g<0>", part) for part in (self.naming.key_start, self._project))
        for shard in self._shards:
            cursor: Any = "0"
            while cursor:
                with as_rewind(), shard.client.pipeline(transaction=False) as pipeline:
                    page: Any = shard.client.scan(cursor, match=start + b"*" + end, count=_SCAN_PAGE)
                    cursor, keys = page[0], [key for key in page[1] if self._is_ours(key)]
                    for key in keys:
                        pipeline.execute_command("HGET", key, self._state_fields[0])  # type: ignore[no-untyped-call]
                    versions = zip(keys, pipeline.execute(), strict=True)
                users = ((key.removesuffix(self._project), version) for key, version in versions if version)
                yield {self.naming.user_id(key): decode_bytes(version) for key, version in users}

    def close(self) -> None:
        self._client.close()

    def _read_marks(self, tag: int) -> dict[str, _Mark]:
        reply = self._shards[self._owner(tag)].call("marks", self._own_key(tag, "offsets"), ())
        numbers = ([int(word) for word in value.split()] for value in reply[1::2])
        return {
            source.decode(): _Mark(offset, tags) for source, (offset, *tags) in zip(reply[::2], numbers, strict=True)
        }

    def _own_key(self, tag: int, name: str) -> str:
        return f"slatewise:{{{tag}}}:{self.naming.project}:{self.naming.prefix}{name}"

    def _owner(self, tag: int) -> int:
        return self._slot_shards[key_slot(b"%d" % tag)]

    def _is_ours(self, key: bytes) -> bool:
        """Another project's name may end like ours."""
        at = len(self.naming.key_start)
        return len(key) == at + 4 + int.from_bytes(key[at : at + 4], "little") + len(self._project)

    def _fields(self, views: Mapping[str, Iterable[str]]) -> list[bytes]:
        names = [f"{self.naming.prefix}{view}:{name}" for view, features in views.items() for name in features]
        return [mmh3.hash(name, signed=False).to_bytes(4, "little") for name in names]

    def _time_field(self, view: str) -> bytes:
        return f"_ts:{self.naming.prefix}{view}".encode()

    def _route(self, keys: Sequence[bytes]) -> Iterator[tuple[_Shard, Sequence[int]]]:
        groups: list[Sequence[int]] = [range(len(keys))]
        if len(self._shards) > 1:
            owners = np.array([self._slot_shards[key_slot(key)] for key in keys])
            groups = [np.flatnonzero(owners == number).tolist() for number in range(len(self._shards))]
        for shard, places in zip(self._shards, groups, strict=True):
            for start in range(0, len(places), _USERS_PER_CALL):
                yield shard, places[start : start + _USERS_PER_CALL]

    def _find_shards(self) -> None:
        with as_rewind():
            owners = _slot_owners(self._client)
            numbers = {client: number for number, client in enumerate(dict.fromkeys(owners))}
            self._slot_shards = [numbers[client] for client in owners]
            self._shards = [self._make_shard(number, client) for client, number in numbers.items()]

    def _make_shard(self, number: int, client: Redis) -> _Shard:
        policy = server_info(client, "memory").get("maxmemory_policy", "")
        if policy.startswith(("allkeys", "volatile") if self._key_ttl_s else "allkeys"):
            raise SlatewiseError(
                f"Redis may evict keys (maxmemory-policy {policy}), which would lose users: set noeviction"
            )
        tag = next(tag for tag in count() if self._owner(tag) == number)
        return _Shard(client, tag, self._own_key(tag, f"calls:{secrets.token_hex(8)}"))


def _slot_owners(client: Client) -> list[Redis]:
    if not isinstance(client, RedisCluster):
        return [client] * REDIS_CLUSTER_HASH_SLOTS
    client.nodes_manager.initialize()
    slots = client.nodes_manager.slots_cache
    if len(slots) < REDIS_CLUSTER_HASH_SLOTS:
        raise RewindError("some of the Redis Cluster's slots have no node")
    return [client.get_redis_connection(slots[slot][0]) for slot in range(REDIS_CLUSTER_HASH_SLOTS)]
