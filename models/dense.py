"""The diversifier for plain arrays, outside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from slatewise.features.compiled import Array
from slatewise.models.beliefs import ALIGNMENT, Divisor, Pool, ScoreKind, make_policy
from slatewise.models.diversifier import select_slate


@dataclass(frozen=True)
class Family:
    """A set of intents."""

    alignment: Array  # [candidates, intents]; a row sums to 1, or to 0 for a candidate with no value
    prior: Array  # [intents]
    gamma: float
    baseline: Array | None = None  # [intents]
    wanes: bool = True


def pack(
    scores: ArrayLike,
    families: Sequence[Family],
    satisfaction: float = 0.5,
    score_kind: ScoreKind = "relative",
    divide_by: Divisor = "everyone",
) -> tuple[Pool, Array]:
    """The pool and the policy that `select_slate` takes. `scores` has shape [candidates]."""
    scores = np.ascontiguousarray(scores, np.float64)
    if not np.isfinite(scores).all():
        raise ValueError("scores must be finite")
    dense = np.hstack([np.empty((len(scores), 0)), *(family.alignment for family in families)])
    family_of = np.repeat(np.arange(len(families), dtype=np.int32), [len(f.prior) for f in families])
    candidates, intents = np.nonzero(dense)
    alignments = np.empty(len(intents), ALIGNMENT)
    alignments["intent"] = alignments["group"] = intents
    alignments["family"], alignments["share"] = family_of[intents], dense[candidates, intents]
    starts = np.searchsorted(candidates, np.arange(len(scores) + 1)).astype(np.int32)
    priors = np.concatenate([[], *(f.prior for f in families)])
    baselines = np.concatenate([[], *(0 * f.prior if f.baseline is None else f.baseline for f in families)])
    policy = make_policy([family.gamma for family in families], satisfaction, score_kind, divide_by)
    policy["wanes"][0, : len(families)] = [family.wanes for family in families]
    return Pool(scores, starts, alignments, priors, baselines, family_of), policy


def diversify(
    scores: ArrayLike,
    families: Sequence[Family],
    size: int,
    satisfaction: float = 0.5,
    score_kind: ScoreKind = "relative",
    divide_by: Divisor = "everyone",
) -> Array:
    """The numbers of the `size` candidates to show, in order."""
    pool, policy = pack(scores, families, satisfaction, score_kind, divide_by)
    return select_slate(*pool, policy, size)
