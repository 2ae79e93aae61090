"""Add our views to a Feast repo that is someone else's, and connect to its online store."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock

from slatewise.features.errors import SlatewiseError
from slatewise.features.feast_definitions import OWNER_TAG, LogLocation, define, register
from slatewise.features.sqlite_store import SqliteStore
from slatewise.features.store import FeastConfig, Naming, StoreConfig, UserStore
from slatewise.features.views import LIVE_VIEWS, LOGGED_VIEWS, STATE_VIEW

if TYPE_CHECKING:
    from feast import Entity, FeatureStore

_FILE_OFFLINE_STORES = ("duckdb", "dask", "file")


def join_repo(repo: Path, store: StoreConfig, feast: FeastConfig, log: LogLocation) -> UserStore:
    if store.url:
        raise SlatewiseError("set store.url or feast.repo, not both: a joined repo names its own online store")
    _check_store_is_safe(_read_settings(repo / "feature_store.yaml"))
    from feast import FeatureStore

    # The lock is in the repo, since workers that share it need not share a data dir.
    with FileLock(repo / ".slatewise.lock") if os.access(repo, os.W_OK) else nullcontext():
        theirs = FeatureStore(repo_path=str(repo))
        entity = next((entity for entity in theirs.list_entities() if entity.name == feast.entity), None)
        _check_views_fit(theirs, entity, feast)
        naming = Naming(theirs.project, entity.join_key if entity else feast.entity, feast.entity_type, feast.prefix)
        online, reads_files = (theirs.config.online_store, theirs.config.offline_store.type in _FILE_OFFLINE_STORES)
        definitions = define(
            naming, feast.entity, log if reads_files else None, owns_entity=not entity or _is_ours(entity)
        )
        if online.type == "sqlite":
            register(theirs, naming, definitions, needs_tables=not (repo / online.path).exists())
            return SqliteStore(repo / online.path, naming, store.timeout_s)
        opened = _open_redis(online, naming, store.timeout_s)
        register(theirs, naming, definitions, needs_tables=False)
        return opened


def _read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise SlatewiseError(f"feast.repo: {path.parent} has no {path.name}")
    try:
        settings = yaml.safe_load(os.path.expandvars(path.read_text()))
    except yaml.YAMLError:  # its text would quote the file, with any password in it
        settings = None
    if not isinstance(settings, dict):
        raise SlatewiseError(f"feast.repo: {path} does not hold valid YAML settings")
    return settings


def _check_store_is_safe(settings: dict[str, Any]) -> None:
    online, registry = settings.get("online_store", "sqlite") or "none", settings.get("registry")
    kind = online if isinstance(online, str) else online.get("type", "sqlite")
    if kind not in ("sqlite", "redis"):
        raise SlatewiseError(f"the repo's online store is {kind!r}; only sqlite and redis can be written safely")
    if settings.get("entity_key_serialization_version", 3) != 3:
        raise SlatewiseError("the repo needs entity_key_serialization_version: 3")
    if isinstance(registry, dict) and registry.get("enable_online_feature_view_versioning"):
        raise SlatewiseError("the repo sets enable_online_feature_view_versioning, which would move our views' data")


def _check_views_fit(theirs: "FeatureStore", entity: "Entity | None", feast: FeastConfig) -> None:
    ours = {feast.prefix + view for view in (*LIVE_VIEWS, *LOGGED_VIEWS, STATE_VIEW)}
    for view in theirs.list_all_feature_views():
        if view.name in ours and not _is_ours(view):
            raise SlatewiseError(f"the repo has a view {view.name!r} of its own: choose another feast.prefix")
    if not entity:
        return
    # An entity need not state its type, which then shows only in the views that use it.
    views = [view for view in theirs.list_feature_views() if entity.name in view.entities]
    keys = [column for view in views for column in view.entity_columns if column.name == entity.join_key]
    types = {entity.value_type, *(key.dtype.to_value_type() for key in keys)}
    if others := {kind.name.lower() for kind in types} - {feast.entity_type, "unknown"}:
        raise SlatewiseError(f"feast.entity_type is {feast.entity_type}, but {entity.name!r} is of type {min(others)}")


def _is_ours(definition: Any) -> bool:
    return bool(OWNER_TAG.items() <= definition.tags.items())


def _open_redis(online: Any, naming: Naming, timeout_s: float) -> UserStore:
    from feast.infra.online_stores.redis import RedisOnlineStore

    from slatewise.features.redis_client import as_rewind
    from slatewise.features.redis_store import RedisStore

    timed = f"socket_timeout={timeout_s},socket_connect_timeout={timeout_s},{online.connection_string}"
    with as_rewind():
        client = RedisOnlineStore()._get_client(online.model_copy(update={"connection_string": timed}))
    return RedisStore(client, naming, online.key_ttl_seconds or 0)
