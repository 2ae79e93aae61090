"""Measures of a slate's quality, and of a prediction's."""

import numpy as np

from slatewise.features.compiled import Array

_DECILES = 10


def ndcg(hits: Array, relevant: Array) -> Array:
    """`hits` is bool[slates, size], and `relevant` i[slates] the number of items that could have been hits."""
    discounts = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    values: Array = hits @ discounts / discounts.cumsum()[np.clip(relevant, 1, hits.shape[1]) - 1]
    return values


def intra_list_distance(topic_vectors: Array) -> Array:
    """The mean cosine distance over the pairs of each slate, from f[slates, size, topics].

    Items with no topic are left out. A slate with fewer than two others gives NaN.
    """
    norms = np.linalg.norm(topic_vectors, axis=2, keepdims=True)
    counts = (norms > 0).sum(axis=(1, 2))
    summed = np.divide(topic_vectors, norms, out=np.zeros(topic_vectors.shape), where=norms > 0).sum(axis=1)
    pairs = np.where(counts > 1, counts * (counts - 1), np.nan)
    distances: Array = 1 - ((summed**2).sum(axis=1) - counts) / pairs
    return distances


def auc(predictions: Array, labels: Array) -> float:
    """The chance that a positive is predicted above a negative. NaN unless there are both."""
    positives, negatives = predictions[labels == 1], np.sort(predictions[labels == 0])
    if not len(positives) or not len(negatives):
        return np.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def calibration(predictions: Array, labels: Array) -> Array:
    """f8[deciles, 2]: the mean prediction and the mean label in each tenth of the predictions."""
    order = np.argsort(predictions, kind="stable")
    groups = [group for group in np.array_split(order, _DECILES) if len(group)]
    return np.array([(predictions[group].mean(), labels[group].mean()) for group in groups]).reshape(-1, 2)


def calibration_error(predictions: Array, labels: Array) -> float:
    curve = calibration(predictions, labels)
    return float(np.abs(curve[:, 0] - curve[:, 1]).mean()) if len(curve) else np.nan
