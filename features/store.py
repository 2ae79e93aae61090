"""What the checkpoint needs of an online store, and the names that Feast expects in one.

The stores write Feast's stock format themselves: a column at a time, and with a compare-and-set, neither
of which `push` offers. They do not import Feast, which takes seconds.
"""

import re
import secrets
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, SecretStr, field_validator

from slatewise.features.config import Config, Duration
from slatewise.features.errors import DeadLetterError
from slatewise.features.views import LiveFeatures

EntityType = Literal["string", "int64"]
_NAME = r"^[A-Za-z][A-Za-z0-9_]*$"
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_FEAST_STRING, _FEAST_INT64 = 2, 4


class StoreConfig(Config):
    url: SecretStr | None = None
    """`redis://HOST:PORT/DB`, or `rediss://` for TLS; any node of a cluster will do. Unset: SQLite."""
    password: SecretStr | None = None
    """Redis's password, if the URL has none."""
    ca_file: Path | None = None
    """For `rediss://`: the authority to trust instead of the system's."""
    cert_file: Path | None = None
    """For `rediss://`: a client certificate."""
    key_file: Path | None = None
    """That certificate's key."""
    timeout_s: float = Field(5, gt=0)
    """A store that is silent for this long is taken to be away."""
    cache_users: int = Field(100_000, ge=1)
    """Users that a worker keeps in memory, at 0.3 to 6 KB each."""
    expire_after: Duration | None = Field(None, gt=timedelta(0))
    """Erase users who were not written for this long. Keep it longer than Kafka's retention."""

    @field_validator("url")
    @classmethod
    def _check_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("redis://", "rediss://")):
            raise ValueError("must begin with redis:// or rediss://")
        return url or None


class FeastConfig(Config):
    repo: Path | None = None
    """An existing Feast repo to join, with its own online store. Unset: `<data_dir>/feast`."""
    entity: str = Field("user_id", pattern=_NAME)
    """The entity's name. One that the repo has is used as it is, with its join key."""
    entity_type: EntityType = "string"
    """The type of the entity's key."""
    prefix: str = Field("", pattern=r"^([A-Za-z][A-Za-z0-9_]*)?$")
    """Put before the name of each of our views."""


def _is_int64(user_id: str) -> bool:
    return bool(_CANONICAL_INTEGER.fullmatch(user_id)) and -(1 << 63) <= int(user_id) < 1 << 63


@dataclass(frozen=True)
class Naming:
    project: str
    join_key: str
    entity_type: EntityType
    prefix: str

    @property
    def key_start(self) -> bytes:
        """What every entity key begins with, in version 3 of Feast's serialization."""
        name, kind = self.join_key.encode(), _FEAST_STRING if self.entity_type == "string" else _FEAST_INT64
        return struct.pack("<III", 1, _FEAST_STRING, len(name)) + name + struct.pack("<I", kind)

    def entity_keys(self, user_ids: Sequence[str], suffix: bytes = b"") -> list[bytes]:
        start = self.key_start
        if self.entity_type == "int64":
            # A refused request is still answered, so an id that is no integer must read as an absent user.
            numbers = [struct.pack("<Iq", 8, int(user)) if _is_int64(user) else b"" for user in user_ids]
            return [start + number + suffix for number in numbers]
        encoded = map(str.encode, user_ids)
        return [b"".join((start, len(user).to_bytes(4, "little"), user, suffix)) for user in encoded]

    def user_id(self, entity_key: bytes) -> str:
        value = entity_key[len(self.key_start) + 4 :]
        return value.decode() if self.entity_type == "string" else str(struct.unpack("<q", value)[0])

    def check_user_id(self, user_id: str) -> None:
        """`7` and `007` would share an int64 key, so only one spelling is taken."""
        if self.entity_type == "int64" and not _is_int64(user_id):
            raise DeadLetterError("invalid", "user_id: the Feast entity is an int64, so it must be a plain integer")


class Stored(NamedTuple):
    version: bytes
    state: bytes


ABSENT = Stored(b"", b"")


def new_version() -> bytes:
    """The time, for expiry, and a random part: a counter would be reused after the store lost writes."""
    return int(time.time()).to_bytes(8) + secrets.token_bytes(8)


def written_at(version: bytes) -> int:
    return int.from_bytes(version[:8])


class Writes(NamedTuple):
    """Parallel lists, a user each."""

    user_ids: Sequence[str]
    expected: Sequence[bytes]  # the versions that were loaded
    states: Sequence[bytes]  # an empty one removes the user altogether
    #: Without them, the users' features are erased, the materialized ones too.
    features: LiveFeatures | None = None


class UserStore(ABC):
    """Each method raises RewindError when the store is away, or has lost writes."""

    naming: Naming

    @abstractmethod
    def resume(self, sources: Sequence[str]) -> dict[str, int]:
        """Start afresh. Returns the offset below which each source is safely stored, where that is known."""

    @abstractmethod
    def read(self, user_ids: Sequence[str], known_versions: Sequence[bytes]) -> list[Stored | None]:
        """Each user's state, or None where it still has the known version."""

    @abstractmethod
    def write(self, writes: Writes, version: bytes) -> list[str]:
        """Write each user atomically if their version is the expected one. Returns the users where it is not."""

    @abstractmethod
    def write_offsets(self, offsets: Mapping[str, int]) -> None: ...

    @abstractmethod
    def scan(self) -> Iterator[dict[str, bytes]]:
        """Every stored user's version, a page at a time."""

    @abstractmethod
    def close(self) -> None: ...

    def expire(self, page: Mapping[str, bytes], max_age: timedelta) -> set[str]:
        """Remove the old users of one page of `scan`, and return them. Other views of the same entity stay."""
        oldest = time.time() - max_age.total_seconds()
        old = {user_id: version for user_id, version in page.items() if written_at(version) < oldest}
        return old.keys() - set(self.write(Writes(list(old), list(old.values()), [b""] * len(old)), b""))
