"""The candidate model by the keys of users and items: how it is served, trained on the log, and judged."""

import numpy as np
import pyarrow as pa

from slatewise.features.arrays import starts_kept, starts_of
from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.intents import TOPIC
from slatewise.features.keys import look_up
from slatewise.models import diversity, metrics
from slatewise.models.candidate_model import CandidateModel, CandidateModelConfig, train_candidate_model
from slatewise.models.files import Contender, Manifest, RefusedModelError
from slatewise.models.interactions import Interactions, spans

WATCH_COLUMNS = ("user_key", "item_key", "time_ms", "score")

_KEYS = ("user_keys", "item_keys")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.15, 2000
_LEAST_WATCHES = 200
#: A deep list has more hits than a slate does, which makes the gate less of a lottery.
_JUDGED_DEPTH = 50
_JUDGED_HISTORY = 200


class ServedCandidates:
    def __init__(self, manifest: Manifest, tensors: dict[str, Array]) -> None:
        """Raises RefusedModelError for tensors that are no whole model."""
        self.manifest, self.version = manifest, manifest.version
        try:
            self.user_keys, self.item_keys = (tensors[name] for name in _KEYS)
            self.model = CandidateModel.from_tensors({name: t for name, t in tensors.items() if name not in _KEYS})
        except (KeyError, ValueError) as error:
            raise RefusedModelError(f"{self.version} is not a whole candidate model: {error}") from error
        if (len(self.user_keys), len(self.item_keys)) != (self.model.n_users, self.model.n_items):
            raise RefusedModelError(f"{self.version}: its keys do not match its vectors")

    def warmed_up(self) -> "ServedCandidates":
        """Load its compiled code now, so that the swap does not wait for that."""
        self.retrieve(np.ones(1, np.int64), np.zeros(1, np.int32), np.full(1, UNKNOWN), 1)
        return self

    def item_numbers(self, keys: Array) -> Array:
        return look_up(self.item_keys, keys)

    def user_numbers(self, keys: Array, first_event_ms: Array) -> Array:
        """A user who was forgotten after the training, and came back, is a stranger."""
        return np.where(first_event_ms <= self.manifest.trained_until_ms + 1, look_up(self.user_keys, keys), UNKNOWN)

    def retrieve(
        self, lengths: Array, histories: Array, users: Array, count: int, exclude_history: bool = True
    ) -> tuple[Array, Array]:
        """As `CandidateModel.retrieve`, for histories of these lengths, end to end, that may hold UNKNOWN."""
        is_known = histories != UNKNOWN
        starts = starts_kept(starts_of(lengths), is_known)
        return self.model.retrieve(starts, histories[is_known], users, count, exclude_history)


def to_interactions(
    users: Array, items: Array, times_ms: Array | None, catalog: Catalog
) -> tuple[Interactions, Array, Array]:
    """From watches in time order, by key: the interactions, and the sorted keys of their users and items."""
    user_keys, user_numbers = np.unique(users, return_inverse=True)
    item_keys, item_numbers = np.unique(items, return_inverse=True)
    order = np.argsort(user_numbers, kind="stable")
    topic_starts, tags = catalog.tags_of(catalog.rows_of(item_keys), TOPIC)
    topics = np.unique(catalog.arrays.intents["key"][tags["intent"]], return_inverse=True)[1]
    interactions = Interactions(
        starts_of(np.bincount(user_numbers)),
        item_numbers[order].astype(np.int32),
        None if times_ms is None else times_ms[order],
        topic_starts,
        topics.astype(np.int32),
    )
    return interactions, user_keys, item_keys


def earlier_watches(users: Array, rows: Array, most: int) -> tuple[Array, Array]:
    """For some rows of watches in time order: how many the user had before each, and those rows end to end."""
    order = np.argsort(users, kind="stable")
    places = np.argsort(order)[rows]
    firsts = np.searchsorted(users[order], users[rows])
    starts, earlier = spans(order, np.maximum(firsts, places - most), places)
    return np.diff(starts), earlier


def _next_watch_ndcg(model: ServedCandidates, users: Array, items: Array, rows: Array) -> float:
    lengths, earlier = earlier_watches(users, rows, _JUDGED_HISTORY)
    found, _ = model.retrieve(
        lengths, model.item_numbers(items[earlier]), look_up(model.user_keys, users[rows]), _JUDGED_DEPTH
    )
    hits = (found != UNKNOWN) & (found == model.item_numbers(items[rows])[:, None])
    return float(metrics.ndcg(hits, np.ones(len(rows), np.int64)).mean())


def train_on_watches(
    watches: pa.Table,
    catalog: Catalog,
    config: CandidateModelConfig,
    serving: ServedCandidates | None,
    new_watches: int,
) -> Contender | None:
    """None if there are too few. `watches` has WATCH_COLUMNS in time order, and the newest are held out."""
    users, items, times_ms, scores = (watches[name].to_numpy() for name in WATCH_COLUMNS)
    if len(users) < _LEAST_WATCHES:
        return None
    split = len(users) - min(int(_HELD_OUT_SHARE * min(max(new_watches, _LEAST_WATCHES), len(users))), _MOST_HELD_OUT)
    interactions, *keys = to_interactions(users[:split], items[:split], times_ms[:split], catalog)
    tensors = train_candidate_model(interactions, config).tensors() | dict(zip(_KEYS, keys, strict=True))
    manifest = Manifest(
        kind="candidates",
        parent=serving.version if serving else None,
        examples=split,
        trained_until_ms=times_ms[split - 1],
        skewness=diversity.domain_skewness(users, scores),
        metrics={},
        details={"kind": config.kind, "users": interactions.n_users, "items": interactions.n_items},
    )
    newest = np.arange(split, len(users))
    ours = _next_watch_ndcg(ServedCandidates(manifest, tensors), users, items, newest)
    # The first model must beat a draw from the catalogue.
    by_chance = (1 / np.log2(np.arange(_JUDGED_DEPTH) + 2)).sum() / max(
        len(catalog), interactions.n_items, _JUDGED_DEPTH
    )
    theirs = _next_watch_ndcg(serving, users, items, newest) if serving else float(by_chance)
    manifest.metrics["next_watch"] = {"examples": len(newest), "ndcg": ours, "serving_ndcg": theirs}
    is_sound = all(np.isfinite(tensor).all() for tensor in tensors.values())
    return Contender(
        manifest, tensors, is_sound and ours > theirs, f"nDCG@{_JUDGED_DEPTH} {ours:.4f} against {theirs:.4f}"
    )
