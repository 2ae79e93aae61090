"""The items whose points have the largest product with a query: exact, or through a Faiss index."""

import math
from typing import Any

import numpy as np

from slatewise.features.compiled import Array, step
from slatewise.models.edua_attention import dot
from slatewise.models.retrieval_selection import cutoff, write_best

_PRODUCTS_AT_ONCE = 1 << 20
_TRAINING_POINTS_PER_LIST = 40
_RESCORED_PER_RESULT = 3
_FEWEST_PROBES, _MOST_PROBES = 4, 128


class ExactSearch:
    """One matrix product for a batch of queries."""

    def __init__(self, points: Array) -> None:
        """points: float32[items, width]."""
        self.points = points
        # Two sums of the same products differ by at most this much for each unit of the query's length.
        longest = math.sqrt(np.einsum("ij,ij->i", points, points).max(initial=0))
        self.rounding = 2 * points.shape[1] * float(np.finfo(np.float32).eps) * longest

    def search(self, queries: Array, starts: Array, excluded: Array, items: Array, scores: Array) -> None:
        """Write each query's best, in order, into `items` (int32[n, count]) and `scores` (float32, alike).

        queries: float32[n, width]. starts: int64[n + 1], into `excluded` (int32[...]), the items to skip.
        """
        rows = max(_PRODUCTS_AT_ONCE // max(len(self.points), 1), 1)
        found = np.empty(len(self.points), np.int32)
        for first in range(0, len(queries), rows):
            part = slice(first, first + rows)
            rough = queries[part] @ self.points.T
            _refine(
                self.points,
                queries[part],
                rough,
                self.rounding,
                starts[first:],
                excluded,
                found,
                items[part],
                scores[part],
            )


class IndexedSearch:
    """Scans the 4-bit codes of the nearest clusters, then scores the most promising items exactly."""

    def __init__(self, points: Array, index_bytes: Array, probes: int) -> None:
        """points: float32[items, width]. index_bytes: uint8[...], from `build_index`."""
        import faiss

        try:
            self.index: Any = faiss.deserialize_index(index_bytes)
        except RuntimeError as error:
            raise ValueError("the nearest-neighbour index cannot be read") from error
        expected = (len(points), points.shape[1] - 1)
        if not isinstance(self.index, faiss.IndexIVFPQFastScan) or (self.index.ntotal, self.index.d) != expected:
            raise ValueError("the nearest-neighbour index was built for other items")
        self.points = points
        self.index.nprobe = min(probes, self.index.nlist)
        # Faiss would otherwise scan for several queries at once, and break ties by their order.
        self.index.implem = 11
        centres = self.index.quantizer.reconstruct_n(0, self.index.nlist)
        self.clusters = ExactSearch(np.c_[centres, -0.5 * np.square(centres).sum(axis=1)])

    def search(self, queries: Array, starts: Array, excluded: Array, items: Array, scores: Array) -> None:
        """As `ExactSearch.search`."""
        clusters = np.zeros((len(queries), self.index.nprobe), np.int32)
        products = np.zeros(clusters.shape, np.float32)
        self.clusters.search(queries, np.zeros_like(starts), excluded, clusters, products)
        vectors = np.ascontiguousarray(queries[:, :-1])
        distances = np.square(vectors).sum(axis=1, keepdims=True) - 2 * products
        # Excluded items use up places. Rounding lets rows share a call, yet none depends on another.
        wanted = _RESCORED_PER_RESULT * items.shape[1] + np.diff(starts) // 64 * 64
        for size in np.unique(wanted):
            rows = np.flatnonzero(wanted == size)
            _, found = self.index.search_preassigned(
                vectors[rows], int(size), clusters[rows].astype(np.int64), distances[rows]
            )
            scratch = np.empty(size, np.float32)
            _rescore(self.points, queries, rows, found.astype(np.int32), starts, excluded, scratch, items, scores)


def build_index(points: Array, seed: int) -> Array:
    """uint8[...]: an inverted file with product quantisation, of points laid out as `Edua.item_points`.

    Their last column is minus half their squared length, so the largest product is the least distance.
    """
    import faiss

    vectors = points[:, :-1]
    width, lists = vectors.shape[1], math.isqrt(len(vectors))
    index: Any = faiss.IndexIVFPQFastScan(faiss.IndexFlatL2(width), width, lists, width // 2, 4)
    index.by_residual = True
    index.cp.niter, index.cp.seed, index.cp.min_points_per_centroid = 10, seed % 2**31, 1
    sample = np.random.default_rng(seed).permutation(len(vectors))[: _TRAINING_POINTS_PER_LIST * lists]
    index.train(vectors[sample])
    for first in range(0, len(vectors), 100_000):
        index.add(vectors[first : first + 100_000])
    return np.asarray(faiss.serialize_index(index))


def probes_needed(points: Array, index_bytes: Array, queries: Array, recall: float) -> int:
    """How many clusters to scan for `queries` (float32[n, width]) to find `recall` of their top 100."""

    def top(search: ExactSearch | IndexedSearch) -> Array:
        items = np.full((len(queries), 100), -1, np.int32)
        no_exclusions = np.zeros(len(queries) + 1, np.int64), np.zeros(0, np.int32)
        search.search(queries, *no_exclusions, items, np.zeros(items.shape, np.float32))
        return items

    best, indexed = top(ExactSearch(points)), IndexedSearch(points, index_bytes, _FEWEST_PROBES)
    index = indexed.index
    while index.nprobe < min(index.nlist, _MOST_PROBES):
        if (best[:, :, None] == top(indexed)[:, None]).sum() >= recall * best.size:
            break
        index.nprobe = min(index.nprobe * 3 // 2, index.nlist, _MOST_PROBES)
    return int(index.nprobe)


@step
def _refine(
    points: Array,
    queries: Array,
    rough: Array,
    rounding: float,
    starts: Array,
    excluded: Array,
    found: Array,
    items: Array,
    scores: Array,
) -> None:
    """Score again whatever could be among the best, since BLAS rounds differently in different batches."""
    for row in range(len(queries)):
        products = rough[row]
        for at in range(starts[row], starts[row + 1]):
            products[excluded[at]] = -np.inf
        slack = rounding * math.sqrt(dot(queries, row, queries, row))
        least = np.float32(max(cutoff(products, len(products), items.shape[1]) - slack, -3e38))
        size = 0
        for item in range(len(products)):
            found[size] = item
            size += products[item] >= least
        for j in range(size):
            products[j] = dot(queries, row, points, found[j])
        write_best(found, products, size, items[row], scores[row])


@step
def _rescore(
    points: Array,
    queries: Array,
    rows: Array,
    found: Array,
    starts: Array,
    excluded: Array,
    products: Array,
    items: Array,
    scores: Array,
) -> None:
    """Order exactly what the index `found` (int32[len(rows), ...], padded with -1) for each of `rows`."""
    for i, row in enumerate(rows):
        candidates, left_out, size = found[i], excluded[starts[row] : starts[row + 1]], 0
        for item in candidates:
            is_wanted = item >= 0
            for at in range(len(left_out)):
                is_wanted &= left_out[at] != item
            candidates[size] = item
            size += is_wanted
        for j in range(size):
            products[j] = dot(queries, row, points, candidates[j])
        write_best(candidates, products, size, items[row], scores[row])
