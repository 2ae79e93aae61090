"""Compares two files of slates, such as those of two replays with different settings."""

import heapq
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from slatewise.features.decoding import decode
from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.features.messages import Item, Slate
from slatewise.models.metrics import intra_list_distance
from slatewise.terminal import say, show_table
from slatewise.workers.recordings import read_lines

USERS_SHOWN = 10
_MISSING_SHOWN = 3
_MEASURES = ("slates", "missing from the other", "distinct items", "mean diversity_score", "ILD by topics")
_VALUES_PER_BATCH = 1 << 22

#: (user_id, slate_id)
SlateKey = tuple[str, str]
Topics = dict[str, list[str]]


class _Shown(NamedTuple):
    item_ids: tuple[str, ...]
    diversity_score: float


@dataclass(frozen=True)
class Side:
    """One file's slates."""

    slates: int
    #: The slates that the other file lacks.
    only_here: list[SlateKey]
    distinct_items: int
    mean_diversity_score: float | None
    #: Mean intra-list distance by topics. None without the items, or if no slate has two with topics.
    ild: float | None

    def measures(self) -> list[str]:
        """In the order of _MEASURES."""
        counts = [f"{count:,}" for count in (self.slates, len(self.only_here), self.distinct_items)]
        return counts + ["-" if mean is None else f"{mean:.4f}" for mean in (self.mean_diversity_score, self.ild)]


class ChangedUser(NamedTuple):
    user_id: str
    slates: int
    changed: int
    overlap: float


@dataclass(frozen=True)
class SlateDiff:
    """The shares are over the slates of both files, where one that a file lacks has no overlap."""

    a: Side
    b: Side
    #: The share with the same items in the same order.
    identical: float
    #: The mean share of a slate's items that are on both versions of it, in any order.
    overlap: float
    most_changed: list[ChangedUser]

    def passes(self, min_overlap: float | None = None) -> bool:
        return self.identical == 1 if min_overlap is None else self.overlap >= min_overlap

    def show(self, min_overlap: float | None = None) -> None:
        rows = zip(_MEASURES, self.a.measures(), self.b.measures(), strict=True)
        show_table("Slates", ("", "A", "B"), (row for row in rows if row[1:] != ("-", "-")))
        for name, side in (("A", self.a), ("B", self.b)):
            for user_id, slate_id in side.only_here[:_MISSING_SHOWN]:
                say(f"Only in {name}: slate {slate_id!r} of user {user_id!r}")
        if self.most_changed:
            users = ((*user[:3], _percent(user.overlap)) for user in self.most_changed)
            show_table("Users most changed", ("user", "slates", "changed", "overlap"), users)
        say(f"Identical: {_percent(self.identical)}. Mean overlap: {_percent(self.overlap)}.")
        verdict = "The slates are the same" if self.passes() else "The slates differ"
        if min_overlap is not None and not self.passes():
            verdict += f", {'within' if self.passes(min_overlap) else 'beyond'} the tolerance"
        say(verdict)


def _percent(share: float) -> str:
    """Never 100% for less than all."""
    return f"{share if share == 1 else min(share, 0.9999):.2%}"


def diff_slates(a: Path, b: Path, items: Path | None = None) -> SlateDiff:
    """`items` is a recording, for the items' topics."""
    left, right = _read_slates(a), _read_slates(b)
    topics = _read_topics(items) if items else None
    by_user: dict[str, list[tuple[bool, float]]] = defaultdict(list)
    for key in left | right:
        both = key in left and key in right
        by_user[key[0]].append(_compare(left[key].item_ids, right[key].item_ids) if both else (False, 0.0))
    users = (
        ChangedUser(user, len(pairs), sum(not same for same, _ in pairs), fmean(share for _, share in pairs))
        for user, pairs in by_user.items()
    )
    most_changed = heapq.nsmallest(
        USERS_SHOWN,
        (user for user in users if user.changed),
        key=lambda user: (-user.slates * (1 - user.overlap), -user.changed, user.user_id),
    )
    every = [pair for pairs in by_user.values() for pair in pairs] or [(True, 1.0)]
    identical, overlap = (fmean(column) for column in zip(*every, strict=True))
    return SlateDiff(_side(left, right, topics), _side(right, left, topics), identical, overlap, most_changed)


def _compare(a: Sequence[str], b: Sequence[str]) -> tuple[bool, float]:
    return (True, 1.0) if a == b else (False, len(set(a) & set(b)) / max(len(a), len(b)))


def _side(slates: dict[SlateKey, _Shown], other: dict[SlateKey, _Shown], topics: Topics | None) -> Side:
    pages = [slate.item_ids for slate in slates.values()]
    distances = list(_intra_list_distances(pages, topics)) if topics is not None else []
    return Side(
        slates=len(slates),
        only_here=[key for key in slates if key not in other],
        distinct_items=len({item_id for page in pages for item_id in page}),
        mean_diversity_score=fmean(slate.diversity_score for slate in slates.values()) if slates else None,
        ild=fmean(distances) if distances else None,
    )


def _intra_list_distances(pages: list[tuple[str, ...]], topics: Topics) -> Iterator[float]:
    # Each page numbers its own topics, so that a large vocabulary costs nothing.
    by_shape: dict[tuple[int, int], list[tuple[str, ...]]] = defaultdict(list)
    for page in pages:
        if len(page) > 1:
            width = len({topic for item_id in page for topic in topics.get(item_id, ())})
            by_shape[len(page), max(width, 1)].append(page)
    for (size, width), alike in by_shape.items():
        step = max(_VALUES_PER_BATCH // (size * max(size, width)), 1)
        for start in range(0, len(alike), step):
            batch = alike[start : start + step]
            vectors = np.zeros((len(batch), size, width), np.float32)
            for page, page_vectors in zip(batch, vectors, strict=True):
                numbers: dict[str, int] = {}
                for place, item_id in enumerate(page):
                    for topic in topics.get(item_id, ()):
                        page_vectors[place, numbers.setdefault(topic, len(numbers))] = 1
            distances = intra_list_distance(vectors)
            yield from distances[~np.isnan(distances)].tolist()


def _read_slates(path: Path) -> dict[SlateKey, _Shown]:
    """As a consumer does, keep the first of each user's slate id."""
    slates: dict[SlateKey, _Shown] = {}
    for numbers, lines in read_lines(path):
        for number, line in zip(numbers, lines, strict=True):
            try:
                slate = Slate.model_validate_json(line)
            except ValidationError as error:
                problem = error.errors()[0]
                cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
                raise SlatewiseError(f"{path}, line {number} is not a slate: {cause}") from None
            shown = _Shown(tuple(map(sys.intern, slate.item_ids)), slate.diversity_score)
            slates.setdefault((slate.user_id, slate.slate_id), shown)
    return slates


def _read_topics(recording: Path) -> Topics:
    topics: Topics = {}
    for _, lines in read_lines(recording):
        for line in lines:
            with suppress(DeadLetterError):  # the run that made the slates passed over it too
                if isinstance(item := decode(line), Item) and not item.deleted:
                    topics[item.item_id] = [topic for topic in item.topics or () if topic]
    if not topics:
        raise SlatewiseError(f"{recording} holds no items")
    return topics
