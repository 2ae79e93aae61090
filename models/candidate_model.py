"""The built-in candidate model: from live histories to each user's most relevant items."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import Field

from slatewise.features.compiled import Array
from slatewise.features.config import Config
from slatewise.models.candidate_ranker import Ranker
from slatewise.models.candidate_shortlist import Shortlister
from slatewise.models.candidate_signals import Signals, count_signals, log_popularity
from slatewise.models.candidate_tensors import check_tensors, flatten, unflatten
from slatewise.models.edua import Edua, EduaConfig
from slatewise.models.interactions import Interactions, spans
from slatewise.models.retrieval import ExactSearch, IndexedSearch, build_index, probes_needed

_ROWS_AT_ONCE = 128
_INDEX_SAMPLE = 128
_CATCH_UP = 0.3
"""How much of its schedule EDUA repeats once the blend's held-out interactions are put back."""
_LEAST_LOG_RELEVANCE = -60.0


class CandidateModelConfig(Config):
    """How the built-in candidate model is trained."""

    kind: Literal["blend", "edua"] = "blend"
    """`blend` weighs EDUA with item-to-item links, topics and recent popularity. `edua` is EDUA alone."""
    edua: EduaConfig = EduaConfig()
    """EDUA's size and training, for either kind."""
    sharpness: float = Field(0.55, gt=0, le=100)
    """Relevance is the model's odds to this power. Lower leaves the diversifier more room."""
    shortlist: int = Field(160, ge=16, le=4_096)
    """How many items the blend ranks for a user, or more if more are asked for."""
    links: int = Field(64, ge=1, le=1_024)
    """How many similar items of each kind the blend keeps for an item."""
    ease_items: int = Field(4_000, ge=0, le=20_000)
    """The blend fits EASE to this many of the most popular items. Time grows with the cube."""
    ease_l2: float = Field(100.0, gt=0, le=1e6)
    """EASE's regularisation in the blend."""
    index_from_items: int = Field(30_000, ge=1_000)
    """With this many items, EDUA alone searches a nearest-neighbour index instead of scoring all."""
    index_recall: float = Field(0.97, gt=0, le=1)
    """The index scans enough clusters to find this share of the exact top 100, for a sample of users."""


class CandidateModel:
    """A trained model of either kind. Safe to share between threads."""

    def __init__(self, tensors: dict[str, Array]) -> None:
        """Takes tensors that are known to fit together. `from_tensors` checks."""
        self._tensors = tensors
        self._edua = unflatten(Edua, tensors)
        self._popular = tensors["popular_items"]
        self._source: Shortlister | ExactSearch | IndexedSearch
        if "shortlist" in tensors:
            self._source = Shortlister(unflatten(Signals, tensors), self._edua, self._popular)
            self._ranker = unflatten(Ranker, tensors)
        elif "index" in tensors:
            self._source = IndexedSearch(self._edua.item_points, tensors["index"], tensors["probes"].item())
        else:
            self._source = ExactSearch(self._edua.item_points)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> "CandidateModel":
        """Raises ValueError if a name, type, shape or item number is wrong."""
        check_tensors(tensors)
        # Read-only arrays would make every loop compile a second time.
        return cls({name: np.require(array, requirements=("C", "A", "W")) for name, array in tensors.items()})

    def tensors(self) -> dict[str, Array]:
        """Everything that `from_tensors` needs, fit for a safetensors file."""
        return dict(self._tensors)

    @property
    def n_users(self) -> int:
        return int(self._edua.user_offsets.shape[1])

    @property
    def n_items(self) -> int:
        return len(self._edua.item_points)

    def retrieve(
        self, history_starts: Array, history_items: Array, users: Array, count: int, exclude_history: bool = True
    ) -> tuple[Array, Array]:
        """Each row's best items (int32[n, count], padded with -1) and relevance (float32, 1 down to above 0).

        history_starts: int64[n + 1], into `history_items` (int32[...], oldest first).
        users: int32[n], each user's number in training, or -1.
        A row with no history gets what is recently popular. No row depends on the others, bit for bit.
        """
        starts, history, users = self._checked(history_starts, history_items, users)
        items = np.full((len(users), count), -1, np.int32)
        logits = np.full((len(users), count), -np.inf, np.float32)
        if not items.size or not self.n_items:
            return items, np.zeros_like(logits)
        for first in range(0, len(users), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            bounds = starts[first : rows.stop + 1]
            histories = bounds - bounds[0], history[bounds[0] : bounds[-1]]
            self._score(*histories, users[rows], exclude_history, items[rows], logits[rows])

        is_empty = starts[1:] == starts[:-1]
        if is_empty.any():
            size = min(count, len(self._popular))
            items[is_empty] = -1
            items[is_empty, :size] = self._popular[:size]
            logits[is_empty, :size] = self._tensors["popular_logits"][:size]
        best = np.where(items[:, :1] < 0, np.float32(0), logits[:, :1])
        relevance = np.exp(np.clip((logits - best) * self._tensors["sharpness"], _LEAST_LOG_RELEVANCE, 0))
        return items, relevance * (items >= 0)

    def _score(self, starts: Array, history: Array, users: Array, exclude: bool, items: Array, logits: Array) -> None:
        if isinstance(self._source, Shortlister):
            width = max(self._tensors["shortlist"].item(), items.shape[1])
            self._ranker.rank(self._source.shortlist(starts, history, users, width, exclude), items, logits)
        else:
            queries = self._edua.queries(starts, history, users)
            self._source.search(queries, starts if exclude else np.zeros_like(starts), history, items, logits)

    def _checked(self, starts: Array, history: Array, users: Array) -> tuple[Array, Array, Array]:
        """The compiled loops check no bounds."""
        if len(starts) != len(users) + 1 or starts[0] < 0 or starts[-1] > len(history):
            raise ValueError("history_starts must have one more entry than users, and lie within history_items")
        if (starts[1:] < starts[:-1]).any():
            raise ValueError("history_starts must not fall")
        used = history[starts[0] : starts[-1]]
        if len(used) and (used.min() < 0 or used.max() >= self.n_items):
            raise ValueError(f"history_items must be from 0 to {self.n_items - 1}")
        if users.max(initial=-1) >= self.n_users:
            raise ValueError(f"users must be below {self.n_users}")
        return (
            np.ascontiguousarray(starts, np.int64),
            np.ascontiguousarray(history, np.int32),
            np.ascontiguousarray(users, np.int32),
        )


def train_candidate_model(interactions: Interactions, config: CandidateModelConfig, seed: int = 0) -> CandidateModel:
    """The same interactions, settings and seed give the same model."""
    if config.kind == "blend":
        return _train_blend(interactions, config, seed)
    from slatewise.models.edua_training import EduaTrainer  # Serving never pays for importing torch.

    trainer = EduaTrainer(interactions, config.edua, seed)
    trainer.fit()
    return serve_edua(trainer.export(), interactions, config, seed)


def serve_edua(edua: Edua, interactions: Interactions, config: CandidateModelConfig, seed: int = 0) -> CandidateModel:
    """EDUA alone, with an index if the catalogue is large."""
    tensors = _common_tensors(edua, log_popularity(interactions), config)
    if len(edua.item_points) >= config.index_from_items:
        starts = interactions.user_starts
        users = np.random.default_rng(seed).permutation(np.flatnonzero(np.diff(starts)))[:_INDEX_SAMPLE]
        histories = spans(interactions.items.astype(np.int32), starts[users], starts[users + 1])
        queries = edua.queries(*histories, np.full(len(users), -1))
        index = build_index(edua.item_points, seed)
        probes = probes_needed(edua.item_points, index, queries, config.index_recall)
        tensors |= {"index": index, "probes": np.array([probes])}
    return CandidateModel(tensors)


def _train_blend(interactions: Interactions, config: CandidateModelConfig, seed: int) -> CandidateModel:
    from slatewise.models.candidate_training import fit_ranker, hold_out, make_examples
    from slatewise.models.edua_training import EduaTrainer

    rng = np.random.default_rng(seed)
    interactions, held_out = hold_out(interactions, rng)
    earlier = interactions.select(~held_out)
    trainer = EduaTrainer(earlier, config.edua, seed)
    trainer.fit()
    signals = count_signals(earlier, config.links, config.ease_items, config.ease_l2)
    shortlister = Shortlister(signals, trainer.export(), _by_recent_popularity(signals.popularity))
    ranker = fit_ranker(*make_examples(interactions, held_out, shortlister, config.shortlist, rng), rng)

    trainer.use(interactions)
    trainer.fit(_CATCH_UP)
    signals = count_signals(interactions, config.links, config.ease_items, config.ease_l2)
    tensors = _common_tensors(trainer.export(), signals.popularity, config)
    return CandidateModel(tensors | flatten(signals) | flatten(ranker) | {"shortlist": np.array([config.shortlist])})


def _common_tensors(edua: Edua, popularity: Array, config: CandidateModelConfig) -> dict[str, Array]:
    popular = _by_recent_popularity(popularity)
    return flatten(edua) | {
        "popular_items": popular,
        "popular_logits": popularity[popular, 0],
        "sharpness": np.array([config.sharpness], np.float32),
    }


def _by_recent_popularity(popularity: Array) -> Array:
    """int32[...]: the items that anyone consumed, the recently most popular first."""
    order = np.argsort(-popularity[:, 0], kind="stable").astype(np.int32)
    return order[: np.count_nonzero(popularity[:, 0])]
