"""The tensors of a candidate model: their names, and the checks that make unchecked loops safe on them."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from slatewise.features.compiled import Array
from slatewise.models.candidate_ranker import Ranker
from slatewise.models.candidate_shortlist import FEATURES
from slatewise.models.candidate_signals import AGE_HALF_LIVES, LINK_KINDS, POPULARITY_HALF_LIVES, Signals
from slatewise.models.edua import Edua

_Part = TypeVar("_Part", Edua, Signals, Ranker)
#: A tensor's type and shape. A named size must be the same wherever it appears.
_Layout = dict[str, tuple[type, tuple[int | str, ...]]]

_EXACT: _Layout = {
    "edua.user_offsets": (np.float32, ("branches", "users", "dimensions")),
    "edua.item_vectors": (np.float32, ("branches", "items", "dimensions")),
    "edua.attention": (np.float32, ("dimensions", "dimensions")),
    "edua.aspect_means": (np.float32, ("aspects", "dimensions")),
    "edua.item_aspects": (np.float32, ("items", "aspects")),
    "edua.aspect_centre": (np.float32, ("aspects",)),
    "edua.item_points": (np.float32, ("items", "width")),
    "popular_items": (np.int32, ("popular",)),
    "popular_logits": (np.float32, ("popular",)),
    "sharpness": (np.float32, (1,)),
}
_INDEXED: _Layout = _EXACT | {"index": (np.uint8, ("bytes",)), "probes": (np.int64, (1,))}
_BLEND: _Layout = _EXACT | {
    "signals.link_starts": (np.int64, ("link_starts",)),
    "signals.link_items": (np.int32, ("links",)),
    "signals.link_strengths": (np.float32, ("links",)),
    "signals.age_weights": (np.float32, ("ages", len(AGE_HALF_LIVES))),
    "signals.age_depths": (np.int32, ("ages",)),
    "signals.popularity": (np.float32, ("items", len(POPULARITY_HALF_LIVES))),
    "signals.topic_starts": (np.int64, ("topic_starts",)),
    "signals.topics": (np.int32, ("topics",)),
    "ranker.linear": (np.float32, (FEATURES,)),
    "ranker.hidden": (np.float32, ("units", FEATURES)),
    "ranker.hidden_bias": (np.float32, ("units",)),
    "ranker.output": (np.float32, ("units",)),
    "shortlist": (np.int64, (1,)),
}


def flatten(part: Edua | Signals | Ranker) -> dict[str, Array]:
    prefix = type(part).__name__.lower()
    return {f"{prefix}.{field}": np.ascontiguousarray(array) for field, array in part._asdict().items()}


def unflatten(kind: type[_Part], tensors: Mapping[str, Array]) -> _Part:
    return kind(*(tensors[f"{kind.__name__.lower()}.{field}"] for field in kind._fields))


def check_tensors(tensors: Mapping[str, Array]) -> None:
    """Raise ValueError unless these are all the tensors of one model."""
    layout = _BLEND if "shortlist" in tensors else _INDEXED if "index" in tensors else _EXACT
    if tensors.keys() != layout.keys():
        raise ValueError(f"candidate model: missing or unknown tensors {sorted(tensors.keys() ^ layout.keys())}")
    sizes: dict[str, int] = {}
    for name, (dtype, shape) in layout.items():
        array = tensors[name]
        _require(array.dtype == dtype and array.ndim == len(shape), name, "the wrong type or rank")
        for size, actual in zip(shape, array.shape, strict=True):
            expected = sizes.setdefault(size, actual) if isinstance(size, str) else size
            _require(actual == expected, name, "the wrong shape")
        _require(np.isfinite(array).all(), name, "a value that is not finite")
        _require(shape != (1,) or array[0] > 0, name, "a value that is not positive")

    width = 2 * sizes["branches"] * sizes["dimensions"] + 1
    _require(sizes["width"] == width, "edua.item_points", "the wrong shape")
    for name in tensors.keys() & {"popular_items", "signals.link_items"}:
        _require(((tensors[name] >= 0) & (tensors[name] < sizes["items"])).all(), name, "an unknown item")
    if layout is _BLEND:
        _require((tensors["signals.topics"] >= 0).all(), "signals.topics", "a negative topic")
        _check_starts(tensors, "signals.link_starts", LINK_KINDS * sizes["items"], sizes["links"])
        _check_starts(tensors, "signals.topic_starts", sizes["items"], sizes["topics"])


def _check_starts(tensors: Mapping[str, Array], name: str, rows: int, entries: int) -> None:
    starts = tensors[name]
    _require(len(starts) == rows + 1, name, "the wrong shape")
    _require(starts[0] == 0 and starts[-1] == entries and (np.diff(starts) >= 0).all(), name, "bad offsets")


def _require(holds: bool | np.bool_, name: str, fault: str) -> None:
    if not holds:
        raise ValueError(f"candidate model: tensor {name} has {fault}")
