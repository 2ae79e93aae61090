"""Our views as Feast definitions, and their registration.

They are written into the repo as a file that needs no Slatewise, so that a later `feast apply` keeps them.
"""

import runpy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from slatewise.features.profile import CONTEXT_FEATURES
from slatewise.features.store import Naming
from slatewise.features.views import LIVE_VIEWS, LOGGED_VIEWS, STATE_FEATURES, STATE_VIEW, Kind

if TYPE_CHECKING:
    from feast import FeatureStore

OWNER_TAG = {"owner": "slatewise"}

_FEAST_TYPES: dict[Kind, str] = {
    "int": "Int64",
    "float": "Float64",
    "string": "String",
    "bytes": "Bytes",
    "strings": "Array(String)",
    "floats": "Array(Float64)",
}

_OPENING = '''\
"""Written by Slatewise. Keep it in the repo: without it, `feast apply` deletes these views and their data."""

import glob
from datetime import timedelta
from pathlib import Path

from feast import Entity, FeatureView, Field, FileSource, ValueType
from feast.types import Array, Bytes, Float32, Float64, Int64, String

_REPO = Path(__file__).resolve().parent


def _entity():
    return Entity(name={entity!r}, join_keys=[{join_key!r}], value_type=ValueType.{value_type}, tags={tags!r})


def _view(name, source, days, **features):
    schema = [Field(name=feature, dtype=dtype) for feature, dtype in features.items()]
    schema.append(Field(name={join_key!r}, dtype={key_type}))
    ttl, tags = timedelta(days=days), {tags!r}
    return FeatureView(name=name, entities=[_entity()], schema=schema, source=source, ttl=ttl, tags=tags)


def _source(name, path):
    times = {{"timestamp_field": "event_timestamp", "created_timestamp_column": "created_timestamp"}}
    return FileSource(name=name, path=path, s3_endpoint_override={s3_endpoint!r}, **times)


def _local(path):
    """Feast's DuckDB store takes a path as a pattern, and a relative one from the working directory."""
    return glob.escape(str((_REPO / path).resolve()))


# The live views' source stays empty, so that materializing never overwrites them.
nothing = _source({empty_name!r}, _local({empty_file!r}))
'''


@dataclass(frozen=True)
class LogLocation:
    """Where Feast's offline store finds the feature log."""

    url: str
    retention_days: int
    s3_endpoint: str | None = None


def _empty_file(naming: Naming) -> str:
    return f"{naming.prefix}slatewise_empty.parquet"


def _feast_type(feature: str, kind: Kind) -> str:
    """The log keeps these in single precision, which Feast will not materialize as Float64."""
    return "Float32" if feature in CONTEXT_FEATURES else _FEAST_TYPES[kind]


def define(naming: Naming, entity: str, log: LogLocation | None, *, owns_entity: bool) -> str:
    """The file's text. A relative `log.url` is from the repo. With no `log` there are no logged views."""
    text = _OPENING.format(
        entity=entity,
        join_key=naming.join_key,
        value_type=naming.entity_type.upper(),
        key_type=naming.entity_type.title(),
        tags=OWNER_TAG,
        s3_endpoint=log and log.s3_endpoint,
        empty_name=f"{naming.prefix}slatewise_nothing",
        empty_file=_empty_file(naming),
    )
    views = [(view, "nothing", 0, features) for view, features in (LIVE_VIEWS | {STATE_VIEW: STATE_FEATURES}).items()]
    if log:
        folder = repr(log.url) if "://" in log.url else f"_local({log.url!r})"
        text += f"log = _source('{naming.prefix}slatewise_log', {folder} + '/*.parquet')\n"
        views += [(view, "log", log.retention_days, features) for view, features in LOGGED_VIEWS.items()]
    if owns_entity:
        text += "entity = _entity()\n"
    for view, source, days, features in views:
        fields = "".join(f"    {name}={_feast_type(name, kind)},\n" for name, kind in features.items())
        text += f"\n{view} = _view(\n    {naming.prefix + view!r},\n    {source},\n    {days},\n{fields})\n"
    return text


def register(store: "FeatureStore", naming: Naming, definitions: str, *, needs_tables: bool) -> None:
    """Never deletes, and writes nothing that is up to date, since a registry may have other writers."""
    from feast import Entity, FeatureView

    path = store.repo_path / f"{naming.prefix}slatewise_views.py"
    if is_new := not path.exists() or path.read_text("utf-8") != definitions:
        path.write_text(definitions, "utf-8")
    defined = runpy.run_path(str(path)).values()
    views = [value for value in defined if isinstance(value, FeatureView)]
    empty = store.repo_path / _empty_file(naming)
    if is_new or not empty.exists():
        pq.write_table(_empty_table([view for view in views if not view.ttl]), empty)
    registered = list(map(_outline, store.list_feature_views()))
    if needs_tables or any(_outline(view) not in registered for view in views):
        store.apply([*(value for value in defined if isinstance(value, Entity)), *views])


def _outline(view: Any) -> tuple[object, ...]:
    fields = sorted((field.name, str(field.dtype)) for field in view.schema)
    source = [getattr(view.batch_source, name, None) or None for name in ("path", "s3_endpoint_override")]
    return view.name, view.entities, view.ttl or None, fields, source


def _empty_table(views: list[Any]) -> pa.Table:
    from feast.type_map import feast_value_type_to_pa

    fields = (field for view in views for field in view.schema)
    columns = {field.name: feast_value_type_to_pa(field.dtype.to_value_type()) for field in fields}
    columns |= dict.fromkeys(("event_timestamp", "created_timestamp"), pa.timestamp("us", "UTC"))
    return pa.schema(columns).empty_table()
