"""One user at a glance: their stored state, run through the engine without being written back."""

import time
from contextlib import closing
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.messages import Placement, Slate, from_ms
from slatewise.features.state import check_format
from slatewise.features.views import LIVE_ROW, LiveFeatures
from slatewise.terminal import say, show_table, warn
from slatewise.workers.assembly import make_engine, make_model_loader, make_store
from slatewise.workers.batches import Batch, Chunk, split_records
from slatewise.workers.engine import Engine
from slatewise.workers.replay import CATALOG_FOLDER, load_saved_catalog
from slatewise.workers.settings import Settings

_BAR_WIDTH = 24
_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"


class Inspection(BaseModel):
    user_id: str
    features: dict[str, dict[str, Any]]
    """As of the user's last event."""
    session_is_open: bool
    slate: Slate
    titles: dict[str, str]


def _load_catalog(settings: Settings, engine: Engine) -> None:
    """What replays left in the folder, and the topics too if a broker is named or no replay has been here."""
    load_saved_catalog(settings.data_dir, engine)
    if not (settings.data_dir / CATALOG_FOLDER).is_dir() or "bootstrap_servers" in settings.kafka.model_fields_set:
        from slatewise.workers.kafka_catalog import new_items

        try:
            for items in new_items(settings, engine.catalog, {}):
                engine.add_items(items)
        except RewindError as error:
            warn(f"warning: the catalogue may be incomplete, and with it all that follows. {error}")


def inspect_user(settings: Settings, user_id: str, at_ms: int | None = None) -> Inspection:
    if not (settings.store.url or settings.feast.repo or (settings.data_dir / "feast").is_dir()):
        raise SlatewiseError(f"{settings.data_dir} holds no features: give the --data-dir of a replay or a worker")
    with closing(make_store(settings)) as store:
        (stored,) = store.read([user_id], [b""])
    if not stored or not stored.state:
        raise SlatewiseError(f"the store has no user {user_id!r}")
    states, engine, loader = ([check_format(user_id, stored.state)], make_engine(settings), make_model_loader(settings))
    _load_catalog(settings, engine)
    engine.serving.swap(loader.intent, loader.candidates)
    if not (user := engine.run(Batch.refresh([user_id]), states).changed.get(user_id)) or not user.features:
        raise SlatewiseError(f"the user {user_id!r} was forgotten")
    rows = np.frombuffer(user.features, LIVE_ROW)
    features = LiveFeatures(rows, [user.model_version], engine.catalog.intent_names).of_user(0)

    at_ms = round(time.time() * 1000) if at_ms is None else at_ms
    request = {
        "type": "request",
        "user_id": user_id,
        "timestamp": from_ms(at_ms),
        "request_id": "inspect",
        "explain": True,
    }
    (batch,) = split_records([Chunk("inspect", [orjson.dumps(request)], [0])], at_ms, engine.catalog, [])
    assert isinstance(batch, Batch)
    slate = Slate.model_validate_json(engine.run(batch, states).slates[0].value)
    return Inspection(
        user_id=user_id,
        features=features,
        session_is_open=at_ms - features["user_session"]["last_event_ms"] <= 1000 * settings.state.session_gap_s,
        slate=slate,
        titles={
            item_id: engine.catalog.titles[item_id] for item_id in slate.item_ids if item_id in engine.catalog.titles
        },
    )


def _bar(probability: float) -> str:
    whole, eighths = divmod(round(probability * _BAR_WIDTH * 8), 8)
    return ("█" * whole + _PARTIAL_BLOCKS[eighths].strip()).ljust(_BAR_WIDTH, "·")


def _why(placement: Placement) -> str:
    """Its intents, the one that was most wanting first."""
    beliefs = [
        (belief, name)
        for family, named in placement.beliefs.items()
        for name, belief in named.items()
        if name != "another"
    ]
    served = ", ".join(f"{name} ({belief:.2f})" for belief, name in sorted(beliefs, reverse=True)[:4])
    return f"{'pinned; ' if placement.pinned else ''}{served or 'no metadata'}"


def _features_line(features: dict[str, Any]) -> str:
    shown = {name: value for name, value in features.items() if name != "last_event_ms" and value is not None}
    return "  " + "  ".join(
        f"{name}={value:.3g}" if 0 < value < 100 else f"{name}={value:.0f}" for name, value in shown.items()
    )


def show_inspection(inspection: Inspection) -> None:
    session, slate = inspection.features["user_session"], inspection.slate
    last_seen = f"{from_ms(session['last_event_ms']):%Y-%m-%d %H:%M:%S} UTC"
    say(f"User {inspection.user_id}" + (f", in variant {slate.variant}" if slate.variant else ""))
    say(f"\n{'Session, open' if inspection.session_is_open else 'Last session, ended'} (last event {last_seen})")
    say(_features_line(session))
    say(f"Diversity\n{_features_line(inspection.features['user_diversity'])}\n")
    priors = [
        (family if place == 0 else "", name, _bar(probability), f"{probability:.1%}")
        for family, named in slate.priors.items()
        for place, (name, probability) in enumerate(named.items())
    ]
    show_table(f"Priors, from {slate.model_version}", ("family", "intent", "", ""), priors)
    say()
    rows = [
        (position, placed.item_id, inspection.titles.get(placed.item_id, ""), placed.original_rank, _why(placed))
        for position, placed in enumerate(slate.explanation or (), 1)
    ]
    show_table(
        f"Slate, with candidates from the {slate.source}",
        ("", "item", "title", "was", "serves (belief when chosen)"),
        rows,
    )
