"""Open the online store of a Feast repo: our own in the data dir, or one that we join.

For our own, Feast itself is imported only when something must be registered.
"""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from slatewise.features.feast_definitions import LogLocation, define, register
from slatewise.features.feast_joining import join_repo
from slatewise.features.sqlite_store import SqliteStore
from slatewise.features.store import FeastConfig, Naming, StoreConfig, UserStore

PROJECT = "slatewise"
PASSWORD_VARIABLE = "SLATEWISE_STORE__PASSWORD"
_DATABASE = "online.db"


def open_store(data_dir: Path, store: StoreConfig, feast: FeastConfig, log: LogLocation) -> UserStore:
    """Register the views if need be, and connect to the repo's online store."""
    data_dir = data_dir.resolve()
    data_dir.mkdir(parents=True, exist_ok=True)
    if feast.repo:
        return join_repo(feast.repo.resolve(), store, feast, log)
    repo, naming = data_dir / "feast", own_naming(feast)
    if "://" not in log.url and (folder := Path(log.url).resolve()).is_relative_to(data_dir):
        log = replace(log, url=os.path.relpath(folder, repo))  # so that it moves with the data dir
    definitions = define(naming, feast.entity, log, owns_entity=True)
    with FileLock(data_dir / ".feast.lock"):
        if not store.url:
            _set_up(repo, {"type": "sqlite", "path": _DATABASE}, naming, definitions)
            return SqliteStore(repo / _DATABASE, naming, store.timeout_s)
        opened, online = _open_redis(store, naming)
        _set_up(repo, online, naming, definitions)
        return opened


def own_naming(feast: FeastConfig) -> Naming:
    return Naming(PROJECT, feast.entity, feast.entity_type, feast.prefix)


def _set_up(repo: Path, online: dict[str, str], naming: Naming, definitions: str) -> None:
    settings = {
        "project": PROJECT,
        "provider": "local",
        "registry": "registry.db",
        "online_store": online,
        "offline_store": {"type": "duckdb"},
        "entity_key_serialization_version": 3,
    }
    # The registry holds absolute paths, so a repo that was moved is registered again.
    stamp, fingerprint = (repo / ".registered", xxh3_64_hexdigest(os.fsencode(f"{repo}{settings}{definitions}")))
    needed = [stamp.name, "registry.db", "feature_store.yaml", *([_DATABASE] if "path" in online else [])]
    if all((repo / name).exists() for name in needed) and stamp.read_text() == fingerprint:
        return
    from feast import FeatureStore

    repo.mkdir(exist_ok=True)
    (repo / "feature_store.yaml").write_text(yaml.dump(settings, Dumper=_Dumper))
    register(FeatureStore(repo_path=str(repo)), naming, definitions, needs_tables=True)
    stamp.write_text(fingerprint)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Feast fills in variables before it parses the file, and only a block takes any character."""
        return super().represent_scalar(tag, value, "|" if "${" in value else style)


def _open_redis(store: StoreConfig, naming: Naming) -> tuple[UserStore, dict[str, str]]:
    """Also gives the same server in Feast's settings, with a variable in place of the password."""
    from redis import RedisCluster

    from slatewise.features.redis_client import connect, server_options
    from slatewise.features.redis_store import RedisStore

    client, options = connect(store), server_options(store)
    address = f"{options.pop('host')}:{options.pop('port')}"
    if "password" in options:
        options["password"] = f"${{{PASSWORD_VARIABLE}}}"
    # Feast splits at every comma, and reads each value as JSON.
    given = (f"{name}={json.dumps(value)}".replace(",", r"\u002c") for name, value in options.items())
    kind = "redis_cluster" if isinstance(client, RedisCluster) else "redis"
    online = {"type": "redis", "redis_type": kind, "connection_string": ",".join([address, *given])}
    return RedisStore(client, naming), online
