"""The diversifier alone, called from Python, against every strategy of pyversity on the same candidates."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyversity

from benchmarks.results import Figure, Target
from slatewise.models.dense import Family, pack
from slatewise.models.diversifier import select_slate
from slatewise.settings import make_settings

SIZES = ((100, 10), (1000, 20), (10_000, 50))
_TOPICS, _POOLS = 50, 20
#: Its memory is quadratic in the candidates, and it is never the fastest.
_SLOWEST = pyversity.Strategy.COVER


def _best_us(calls: list[Callable[[], object]]) -> float:
    """Over different inputs in turn, so that the processor cannot learn one by heart."""
    return 1e6 * min(timeit.repeat(lambda: [call() for call in calls], number=1, repeat=7)) / len(calls)


def _families(rng: np.random.Generator, count: int) -> list[Family]:
    """The five that the engine has, at their default strengths. The topics are last."""
    slates, creators = (make_settings().slates, np.where(rng.random(count) < 0.8, 0, rng.integers(1, 20, count)))
    topics = np.zeros((count, _TOPICS))
    for chance in (1, 0.6, 0.3):
        topics[np.arange(count), (_TOPICS * rng.random(count) ** 2).astype(int)] += rng.random(count) < chance
    alignments = {
        "exploration": np.eye(2)[np.minimum(creators, 1)],
        "creator": np.eye(20)[creators],
        "visit_length": np.eye(3)[rng.integers(3, size=count)],
        "reach": np.eye(6)[rng.integers(6, size=count)],
        "topic": (topics > 0) / (topics > 0).sum(axis=1, keepdims=True),
    }
    return [
        Family(alignment, rng.dirichlet(np.ones(alignment.shape[1])), slates.gamma_of(name), wanes=name != "reach")
        for name, alignment in alignments.items()
    ]


def kernel(seed: int) -> Iterator[Figure | Target]:
    rng, satisfaction = np.random.default_rng(seed), make_settings().slates.satisfaction
    for count, size in SIZES:
        inputs = [(-np.sort(-rng.lognormal(-3, 0.4, count)), _families(rng, count)) for _ in range(_POOLS)]
        packed = [pack(scores, families, satisfaction) for scores, families in inputs]
        ours = _best_us([partial(select_slate, *pool, policy, size) for pool, policy in packed])
        arrays = [(families[-1].alignment.astype(np.float32), scores.astype(np.float32)) for scores, families in inputs]
        theirs = {
            strategy.name: _best_us(
                [
                    partial(pyversity.diversify, *pair, size, strategy)
                    for pair in arrays[: 200_000 // (count * size) + 2]
                ]
            )
            for strategy in pyversity.Strategy
            if strategy != _SLOWEST
        }
        fastest = min(theirs, key=theirs.__getitem__)
        yield Figure(
            f"kernel, {size} of {count:,}", f"ours {ours:,.1f} us; pyversity's {fastest} {theirs[fastest]:,.1f} us"
        )
        yield Target(f"kernel, {size} of {count:,}: times pyversity's fastest", theirs[fastest] / ours, 10)
