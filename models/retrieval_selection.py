"""Choosing and ordering the best of a few thousand scores.

Both loops only count comparisons. That vectorises, and beats a heap or a sort, whose branches mispredict.
"""

import numpy as np

from slatewise.features.compiled import Array, step

_MAX_BISECTIONS = 40


@step
def cutoff(scores: Array, size: int, wanted: int) -> float:
    """A value that at least `wanted` of `scores[:size]` (float32) reach, and few more unless they tie."""
    if size <= wanted:
        return -np.inf
    low, high, stride = np.float32(-1), np.float32(1), np.float32(2)
    while low > -np.inf and _count_reaching(scores, size, low) < wanted:
        low, high, stride = low - stride, low, stride * stride
    while high < np.inf and _count_reaching(scores, size, high) > wanted:
        low, high, stride = high, high + stride, stride * stride
    for _ in range(_MAX_BISECTIONS):
        middle = (low + high) / np.float32(2)
        reaching = _count_reaching(scores, size, middle)
        if reaching < wanted:
            high = middle
            continue
        low = middle
        if reaching <= wanted + wanted // 16:
            break
    return low  # type: ignore[return-value]


@step
def _count_reaching(scores: Array, size: int, value: np.float32) -> int:
    count = np.int32(0)
    for j in range(size):
        count = np.int32(count + (scores[j] >= value))
    return count  # type: ignore[return-value]


@step
def write_best(items: Array, scores: Array, size: int, best_items: Array, best_scores: Array) -> None:
    """Write the best of the first `size` distinct items in order, with ties to the lower item number.

    items: int32[...]. scores: float32[...]. best_items, best_scores: [count], left alone past `size`.
    `items` and `scores` are overwritten.
    """
    least = cutoff(scores, size, len(best_items))
    kept = 0
    for j in range(size):
        item, score = items[j], scores[j]
        items[kept], scores[kept] = item, score
        kept += score >= least
    for j in range(kept):
        item, score, rank = items[j], scores[j], np.int32(0)
        for other in range(kept):
            rank = np.int32(rank + ((scores[other] > score) | ((scores[other] == score) & (items[other] < item))))
        if rank < len(best_items):
            best_items[rank], best_scores[rank] = item, score
