"""Our views in a Feast repo: one made for them, or an existing one that they join.

The definitions are written into the repo as a file that needs no Slatewise, so that a later `feast apply`
there keeps them. Feast itself is imported only when something must be registered.
"""

import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from slatewise.features.errors import SlatewiseError
from slatewise.features.sqlite_store import SqliteStore
from slatewise.features.store import FeastConfig, Naming, StoreConfig, UserStore
from slatewise.features.views import LIVE_VIEWS, LOGGED_VIEWS, STATE_FEATURES, STATE_VIEW, Kind

if TYPE_CHECKING:
    from feast import FeatureStore

PROJECT = "slatewise"
PASSWORD_VARIABLE = "SLATEWISE_STORE__PASSWORD"
_DEFINITIONS_FILE = "slatewise_views.py"
_FILE_OFFLINE_STORES = ("duckdb", "dask", "file")
_FEAST_TYPES: dict[Kind, str] = {
    "int": "Int64",
    "float": "Float64",
    "string": "String",
    "bytes": "Bytes",
    "strings": "Array(String)",
    "floats": "Array(Float64)",
}

_DEFINITIONS = '''\
"""Written by Slatewise. Keep it in the repo: without it, `feast apply` deletes these views and their data."""

from datetime import timedelta

from feast import Entity, FeatureView, Field, FileSource, ValueType
from feast.types import Array, Bytes, Float64, Int64, String


def _entity():
    return Entity(name={entity!r}, join_keys=[{join_key!r}], value_type=ValueType.{value_type})


def _view(name, source, days, **features):
    schema = [Field(name=feature, dtype=dtype) for feature, dtype in features.items()]
    schema.append(Field(name={join_key!r}, dtype={key_type}))
    ttl, tags = timedelta(days=days), {{"owner": "slatewise"}}
    return FeatureView(name=name, entities=[_entity()], schema=schema, source=source, ttl=ttl, tags=tags)


def _source(name, path):
    times = {{"timestamp_field": "event_timestamp", "created_timestamp_column": "created_timestamp"}}
    return FileSource(name=name, path=path, s3_endpoint_override={s3_endpoint!r}, **times)


# The live views' source stays empty, so that materializing never overwrites them.
nothing = _source({empty_name!r}, {empty_path!r})
'''


@dataclass(frozen=True)
class LogLocation:
    """Where Feast's offline store finds the feature log."""

    url: str
    retention_days: int
    s3_endpoint: str | None = None


def open_store(data_dir: Path, store: StoreConfig, feast: FeastConfig, log: LogLocation) -> UserStore:
    """Register the views if need be, and connect to the repo's online store."""
    data_dir = data_dir.resolve()
    data_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(data_dir / ".feast.lock"):
        if feast.repo:
            return _join_repo(feast.repo.resolve(), store, feast, log)
        return _open_own_repo(data_dir / "feast", store, feast, log)


def own_naming(feast: FeastConfig) -> Naming:
    return Naming(PROJECT, feast.entity, feast.entity_type, feast.prefix)


def _open_own_repo(repo: Path, store: StoreConfig, feast: FeastConfig, log: LogLocation) -> UserStore:
    naming = own_naming(feast)
    online: dict[str, str] = {"type": "sqlite", "path": "online.db"}
    opened: UserStore | None = None
    if store.url:
        from redis import RedisCluster

        from slatewise.features.redis_store import RedisStore, connect

        client = connect(store)
        opened = RedisStore(client, naming)
        kind = "redis_cluster" if isinstance(client, RedisCluster) else "redis"
        online = {"type": "redis", "redis_type": kind, "connection_string": _connection_string(store, kind)}
    settings = {"project": PROJECT, "provider": "local", "registry": "registry.db", "online_store": online}
    settings |= {"offline_store": {"type": "duckdb"}, "entity_key_serialization_version": 3}  # type: ignore[dict-item]
    definitions = _define(repo, naming, feast.entity, log, logged=True, owns_entity=True)
    stamp, fingerprint = repo / ".registered", xxh3_64_hexdigest(f"{settings}{definitions}".encode())
    needed = [
        stamp,
        repo / "registry.db",
        repo / "feature_store.yaml",
        *([] if opened else [repo / "online.db"]),
    ]
    if not all(path.exists() for path in needed) or stamp.read_text() != fingerprint:
        from feast import FeatureStore

        repo.mkdir(exist_ok=True)
        (repo / "feature_store.yaml").write_text(yaml.safe_dump(settings))
        _register(FeatureStore(repo_path=str(repo)), naming, definitions)
        stamp.write_text(fingerprint)
    return opened or SqliteStore(repo / "online.db", naming, store.timeout_s)


def _connection_string(store: StoreConfig, kind: str) -> str:
    """Feast's form of the URL. The password stays out of the file: Feast fills in a variable."""
    assert store.url
    url = urlsplit(store.url.get_secret_value())
    options = {
        "db": url.path.strip("/") if kind == "redis" else None,
        "username": url.username and unquote(url.username),
        "password": (url.password or store.password) and f'"${{{PASSWORD_VARIABLE}}}"',
        "ssl": url.scheme == "rediss" and "true",
        "ssl_ca_certs": store.ca_file and store.ca_file.resolve(),
        "ssl_certfile": store.cert_file and store.cert_file.resolve(),
        "ssl_keyfile": store.key_file and store.key_file.resolve(),
    }
    given = [f"{name}={value}" for name, value in options.items() if value]
    return ",".join([f"{url.hostname}:{url.port or 6379}", *given])


def _join_repo(repo: Path, store: StoreConfig, feast: FeastConfig, log: LogLocation) -> UserStore:
    from feast import FeatureStore

    if store.url:
        raise SlatewiseError(
            "set store.url or feast.repo, not both: a joined repo names its own online store"
        )
    if not (repo / "feature_store.yaml").is_file():
        raise SlatewiseError(f"feast.repo: {repo} has no feature_store.yaml")
    _check_writable(yaml.safe_load((repo / "feature_store.yaml").read_text()))
    theirs = FeatureStore(repo_path=str(repo))
    entity = next((entity for entity in theirs.list_entities() if entity.name == feast.entity), None)
    if entity and entity.value_type.name.lower() not in (feast.entity_type, "unknown"):
        kind = entity.value_type.name.lower()
        raise SlatewiseError(
            f"the repo's entity {entity.name!r} is of type {kind}, but feast.entity_type is {feast.entity_type}"
        )
    naming = Naming(
        theirs.project, entity.join_key if entity else feast.entity, feast.entity_type, feast.prefix
    )
    ours = {feast.prefix + view for view in (*LIVE_VIEWS, *LOGGED_VIEWS, STATE_VIEW)}
    for view in theirs.list_all_feature_views():
        if view.name in ours and view.tags.get("owner") != "slatewise":
            raise SlatewiseError(f"the repo has a view {view.name!r} of its own: choose another feast.prefix")
    owns_entity = not entity or entity.tags.get("owner") == "slatewise"
    logged = theirs.config.offline_store.type in _FILE_OFFLINE_STORES
    _register(
        theirs, naming, _define(repo, naming, feast.entity, log, logged=logged, owns_entity=owns_entity)
    )
    return _connect_like(theirs, naming, store)


def _check_writable(settings: dict[str, Any]) -> None:
    online, registry = settings.get("online_store") or "sqlite", settings.get("registry")
    kind = online if isinstance(online, str) else online.get("type", "sqlite")
    if kind not in ("sqlite", "redis"):
        raise SlatewiseError(
            f"the repo's online store is {kind!r}, which has no compare-and-set here: use sqlite or redis"
        )
    if settings.get("entity_key_serialization_version", 3) != 3:
        raise SlatewiseError("the repo needs entity_key_serialization_version: 3")
    if isinstance(registry, dict) and registry.get("enable_online_feature_view_versioning"):
        raise SlatewiseError(
            "the repo sets enable_online_feature_view_versioning, which would move our views' data"
        )


def _connect_like(theirs: "FeatureStore", naming: Naming, store: StoreConfig) -> UserStore:
    online = theirs.config.online_store
    if online.type == "sqlite":
        return SqliteStore(theirs.repo_path / online.path, naming, store.timeout_s)
    from feast.infra.online_stores.redis import RedisOnlineStore

    from slatewise.features.redis_store import RedisStore, as_rewind

    timed = online.model_copy(
        update={"connection_string": f"socket_timeout={store.timeout_s},{online.connection_string}"}
    )
    with as_rewind():
        client = RedisOnlineStore()._get_client(timed)
    return RedisStore(client, naming, online.key_ttl_seconds or 0)


def _empty_path(repo: Path, naming: Naming) -> Path:
    return repo / f"slatewise_{naming.prefix}empty.parquet"


def _define(
    repo: Path, naming: Naming, entity: str, log: LogLocation, *, logged: bool, owns_entity: bool
) -> str:
    text = _DEFINITIONS.format(
        entity=entity,
        join_key=naming.join_key,
        value_type=naming.entity_type.upper(),
        key_type=naming.entity_type.title(),
        s3_endpoint=log.s3_endpoint,
        empty_name=f"{naming.prefix}slatewise_nothing",
        empty_path=str(_empty_path(repo, naming)),
    )
    if logged:
        text += f"log = _source({f'{naming.prefix}slatewise_log'!r}, {f'{log.url}/*.parquet'!r})\n"
    if owns_entity:
        text += 'entity = _entity()\nentity.tags = {"owner": "slatewise"}\n'
    views = LIVE_VIEWS | {STATE_VIEW: STATE_FEATURES} | (LOGGED_VIEWS if logged else {})
    for view, features in views.items():
        source, days = ("log", log.retention_days) if view in LOGGED_VIEWS else ("nothing", 0)
        fields = "".join(f"    {name}={_FEAST_TYPES[kind]},\n" for name, kind in features.items())
        text += f"\n{view} = _view(\n    {naming.prefix + view!r},\n    {source},\n    {days},\n{fields})\n"
    return text


def _register(store: "FeatureStore", naming: Naming, definitions: str) -> None:
    """Adds and updates, and never deletes."""
    from feast import Entity, FeatureView
    from feast.type_map import feast_value_type_to_pa

    path = store.repo_path / f"{naming.prefix}{_DEFINITIONS_FILE}"
    if not path.exists() or path.read_text() != definitions:
        path.write_text(definitions)
    objects = [
        value for value in runpy.run_path(str(path)).values() if isinstance(value, Entity | FeatureView)
    ]
    live = [view for view in objects if isinstance(view, FeatureView) and not view.ttl]
    columns = {
        field.name: feast_value_type_to_pa(field.dtype.to_value_type())
        for view in live
        for field in view.schema
    }
    columns |= dict.fromkeys(("event_timestamp", "created_timestamp"), pa.timestamp("us", "UTC"))
    pq.write_table(pa.schema(columns).empty_table(), _empty_path(store.repo_path, naming))
    store.apply(list(objects))
