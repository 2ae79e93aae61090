"""Feast's Redis online store: one hash for each user, which all of the entity's views share.

A batch is one script call to each shard. docs/operations.md says how a shard's lost writes are noticed.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from itertools import count, repeat
from typing import Any

import mmh3
import msgpack
import numpy as np
from redis import Redis, RedisCluster
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError
from redis.retry import Retry

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.store import ABSENT, Naming, StoreConfig, Stored, UserStore, Writes
from slatewise.features.views import (
    LIVE_VIEWS,
    LOGGED_VIEWS,
    STATE_VIEW,
    decode_bytes,
    encode_bytes,
    encode_timestamps,
)

Client = Redis | RedisCluster

_SCRIPT = files(__package__).joinpath("redis_store.lua").read_text()
#: Keeps one call, during which Redis serves nobody else, to a few milliseconds.
_USERS_PER_CALL = 256
_SCAN_PAGE = 1000


@contextmanager
def as_rewind() -> Iterator[None]:
    try:
        yield
    except AuthenticationError as error:
        raise SlatewiseError(
            f"Redis refused the login; check store.url and store.password: {error}"
        ) from None
    except (RedisError, RedisClusterException) as error:
        raise RewindError(f"Redis failed: {error}") from None


def connect(config: StoreConfig) -> Client:
    assert config.url
    url = config.url.get_secret_value()
    files_given = {
        "ssl_ca_certs": config.ca_file,
        "ssl_certfile": config.cert_file,
        "ssl_keyfile": config.key_file,
    }
    options: dict[str, Any] = {name: str(path) for name, path in files_given.items() if path}
    if options and not url.startswith("rediss://"):
        raise SlatewiseError(
            "store.ca_file, cert_file and key_file need a store.url that begins with rediss://"
        )
    # Retrying is the worker's job, since it must also check for lost writes.
    options |= {"socket_timeout": config.timeout_s, "socket_connect_timeout": config.timeout_s}
    options |= {
        "retry": Retry(NoBackoff(), 0),
        "password": config.password and config.password.get_secret_value(),
    }
    try:
        client = Redis.from_url(url, **options)
    except ValueError:
        raise SlatewiseError("store.url is not a valid Redis URL; percent-encode a password in it") from None
    with as_rewind():
        return (
            RedisCluster.from_url(url, **options)
            if _info(client, "cluster").get("cluster_enabled")
            else client
        )


def _info(client: Redis, section: str) -> dict[str, Any]:
    info: Any = client.info(section)
    return dict(info)


@dataclass
class _Shard:
    client: Redis
    calls_key: str
    offsets_key: str
    calls: int = 0

    def call(self, operation: str, shared: object, rows: Sequence[object]) -> list[Any]:
        # Redis's MessagePack predates the binary type, and takes bytes as strings.
        packed = msgpack.packb((self.calls, operation, shared, rows), use_bin_type=False)
        with as_rewind():
            reply: Any = self.client.eval(_SCRIPT, 1, self.calls_key, packed)
        self.calls += 1
        return list(reply)


class RedisStore(UserStore):
    def __init__(self, client: Client, naming: Naming, key_ttl_s: int = 0) -> None:
        """`key_ttl_s` is a joined repo's own expiry of whole entities, which each write renews."""
        self.naming = naming
        self._client, self._key_ttl_s, self._project = client, key_ttl_s, naming.project.encode()
        self._state_fields = [*self._fields({STATE_VIEW: ("version", "state")}), self._time_field(STATE_VIEW)]
        self._live_fields = [*self._fields(LIVE_VIEWS), *map(self._time_field, LIVE_VIEWS)]
        self._logged_fields = [*self._fields(LOGGED_VIEWS), *map(self._time_field, LOGGED_VIEWS)]
        self._shards: list[_Shard] = []
        self._slot_shards: dict[int, int] = {}
        self._find_shards()

    def resume(self, sources: Sequence[str]) -> dict[str, int]:
        self._find_shards()
        replies = [shard.call("offsets", shard.offsets_key, ()) for shard in self._shards]
        marks = [dict(zip(reply[::2], reply[1::2], strict=True)) for reply in replies]
        return {
            source: min(int(shard[source.encode()]) for shard in marks)
            for source in sources
            if all(source.encode() in shard for shard in marks)
        }

    def read(self, user_ids: Sequence[str], known_versions: Sequence[bytes]) -> list[Stored | None]:
        keys = self.naming.entity_keys(user_ids, self._project)
        encoded = {version: encode_bytes(version) for version in set(known_versions)}
        rows = list(zip(keys, map(encoded.get, known_versions), strict=True))
        found: list[Stored | None] = [ABSENT] * len(keys)
        for shard, places in self._route(keys):
            # A changed user is (number, version, state), an unchanged one minus their number, an absent one nothing.
            reply = iter(shard.call("read", self._state_fields, [rows[place] for place in places]))
            for number in reply:
                stored = Stored(decode_bytes(next(reply)), decode_bytes(next(reply))) if number > 0 else None
                found[places[abs(number) - 1]] = stored
        return found

    def write(self, writes: Writes, version: bytes) -> list[str]:
        keys = self.naming.entity_keys(writes.user_ids, self._project)
        encoded = {version: encode_bytes(version) for version in set(writes.expected)}
        columns: list[Iterable[object]] = [
            keys,
            map(encoded.get, writes.expected),
            map(encode_bytes, writes.states),
        ]
        columns.append(repeat(encode_timestamps(np.array([time.time()]))[0]))
        fields, erased = self._state_fields, self._state_fields + self._live_fields + self._logged_fields
        if writes.features:
            fields, erased = self._state_fields + self._live_fields, []
            columns += [*writes.features.columns(), *[encode_timestamps(writes.features.seconds)] * len(LIVE_VIEWS)]
        rows, shared = (
            list(zip(*columns, strict=False)),
            (encode_bytes(version), fields, erased, self._key_ttl_s),
        )
        return [
            writes.user_ids[places[number - 1]]
            for shard, places in self._route(keys)
            for number in shard.call("write", shared, [rows[place] for place in places])
        ]

    def write_offsets(self, offsets: Mapping[str, int]) -> None:
        for shard in self._shards:
            shard.call(
                "offsets", shard.offsets_key, [(source, str(offset)) for source, offset in offsets.items()]
            )

    def scan(self) -> Iterator[dict[str, bytes]]:
        start, end = (
            re.sub(rb"[][*?\\]", rb"\\\g<0>", part) for part in (self.naming.key_start, self._project)
        )
        for shard in self._shards:
            cursor: Any = "0"
            while cursor:
                with as_rewind(), shard.client.pipeline(transaction=False) as pipeline:
                    page: Any = shard.client.scan(cursor, match=start + b"*" + end, count=_SCAN_PAGE)
                    cursor, keys = page[0], [key for key in page[1] if self._is_ours(key)]
                    for key in keys:
                        pipeline.execute_command("HGET", key, self._state_fields[0])
                    versions = zip(keys, pipeline.execute(), strict=True)
                users = ((key.removesuffix(self._project), version) for key, version in versions if version)
                yield {self.naming.user_id(key): decode_bytes(version) for key, version in users}

    def close(self) -> None:
        self._client.close()

    def _is_ours(self, key: bytes) -> bool:
        """Another project's name may end like ours."""
        at = len(self.naming.key_start)
        return len(key) == at + 4 + int.from_bytes(key[at : at + 4], "little") + len(self._project)

    def _fields(self, views: Mapping[str, Iterable[str]]) -> list[bytes]:
        names = [
            f"{self.naming.prefix}{view}:{name}" for view, features in views.items() for name in features
        ]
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
            if isinstance(self._client, RedisCluster):
                self._client.nodes_manager.initialize()
                primaries = self._client.get_primaries()
                slots = self._client.nodes_manager.slots_cache
                self._slot_shards = {slot: primaries.index(nodes[0]) for slot, nodes in slots.items()}
                clients = {
                    n: self._client.get_redis_connection(primaries[n]) for n in self._slot_shards.values()
                }
            else:
                clients = {0: self._client}
            renumbered = {old: new for new, old in enumerate(clients)}
            self._slot_shards = {slot: renumbered[old] for slot, old in self._slot_shards.items()}
            self._shards = [
                self._make_shard(number, client) for number, client in enumerate(clients.values())
            ]

    def _make_shard(self, number: int, client: Redis) -> _Shard:
        policy = _info(client, "memory").get("maxmemory_policy", "")
        if policy.startswith(("allkeys", "volatile") if self._key_ttl_s else "allkeys"):
            raise SlatewiseError(
                f"Redis is set to evict keys (maxmemory-policy {policy}), which would lose users: set noeviction"
            )
        # A hash tag that puts the shard's own keys on the shard.
        tag = next(tag for tag in count() if self._slot_shards.get(key_slot(b"%d" % tag), 0) == number)
        stem = f"slatewise:{{{tag}}}:{self.naming.project}:{self.naming.prefix}"
        return _Shard(client, f"{stem}calls:{secrets.token_hex(8)}", f"{stem}offsets")
