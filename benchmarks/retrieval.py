"""What retrieval costs as the catalogue grows, and how much of the exact top 100 the index finds.

No public data set here has a million items, so the catalogues are simulated. Items and users have tastes in a
latent space. The blend trains on histories drawn from it. EDUA alone is given vectors made from it, so that
every item has one, as after long training.
"""

import argparse
import time

import numpy as np
import torch

from slatewise.features.compiled import Array
from slatewise.features.keys import id_keys
from slatewise.models.candidate_model import CandidateModel, CandidateModelConfig, serve_edua, train_candidate_model
from slatewise.models.edua import Edua, EduaConfig
from slatewise.models.files import Manifest
from slatewise.models.interactions import Interactions
from slatewise.models.served_candidates import ServedCandidates
from slatewise.workers.assembly import warm_up
from slatewise.workers.batches import Chunk
from tests.helpers import item, watch
from tests.pipelines import NOW_MS, InMemory, encode

KINDS = ("catalog", "blend", "edua")
COUNT = 100
BATCH = 256
QUERIES = 2_048
HISTORY = 50
TASTES = 200
LATENT = 16


def simulate(n_items: int, rng: np.random.Generator) -> Interactions:
    """Four watches an item. Item j has taste j % TASTES, and a user's watches are mostly of one taste."""
    n_users = max(4 * n_items // HISTORY, QUERIES)
    shape = (n_users, HISTORY)
    tastes = np.where(
        rng.random(shape) < 0.8, rng.integers(TASTES, size=(n_users, 1)), rng.integers(TASTES, size=shape)
    )
    items = (rng.random(shape) ** 2 * (n_items // TASTES)).astype(np.int64) * TASTES + tastes
    return Interactions(
        user_starts=np.arange(n_users + 1) * HISTORY,
        items=items.ravel().astype(np.int32),
        times_ms=np.sort(rng.integers(10**9, size=shape), axis=1).ravel(),
        topic_starts=np.arange(n_items + 1),
        topics=(np.arange(n_items) % TASTES % 40).astype(np.int32),
    )


def simulated_edua(n_items: int, config: EduaConfig, rng: np.random.Generator) -> Edua:
    """Each vector is a projection of the item's latent point, which lies around its taste's, plus noise."""
    latent = rng.standard_normal((TASTES, LATENT), np.float32)[np.arange(n_items) % TASTES]
    latent += 0.5 * rng.standard_normal(latent.shape, np.float32)
    size = config.dimensions

    def vectors() -> Array:
        points = latent @ rng.standard_normal((LATENT, size), np.float32)
        points += 0.5 * rng.standard_normal(points.shape, np.float32)
        unit: Array = points / np.linalg.norm(points, axis=1, keepdims=True)
        return unit

    own = np.stack([vectors(), vectors()])
    points = np.hstack([own[0], own[0] + 0.5 * vectors(), own[1], own[1] + 0.5 * vectors()])
    return Edua(
        user_offsets=np.zeros((2, 0, size), np.float32),
        item_vectors=own,
        attention=np.eye(size, dtype=np.float32),
        aspect_means=np.zeros((config.aspects, size), np.float32),
        item_aspects=np.zeros((n_items, config.aspects), np.float32),
        aspect_centre=np.zeros(config.aspects, np.float32),
        item_points=np.c_[points, -0.5 * np.square(points).sum(axis=1)],
    )


def retrieve(model: CandidateModel, interactions: Interactions, first: int, rows: int) -> Array:
    starts = interactions.user_starts[first : first + rows + 1]
    return model.retrieve(starts, interactions.items, np.full(rows, -1, np.int32), COUNT)[0]


def microseconds_a_row(model: CandidateModel, interactions: Interactions, rows: int) -> float:
    """The median over batches of different users, after one to warm up."""
    times = []
    for first in (0, *range(0, QUERIES, BATCH)):
        began = time.perf_counter()
        retrieve(model, interactions, first, rows)
        times.append(time.perf_counter() - began)
    return float(np.median(times[1:])) / rows * 1e6


def microseconds_a_slate(model: CandidateModel | None, interactions: Interactions) -> float:
    """Through the engine, from a watch's bytes to its slate's. With no model, from the catalogue alone."""
    ids = np.arange(interactions.n_items).astype(str)
    keys = id_keys(ids.tolist())
    ids, run = ids[np.argsort(keys)], InMemory()  # a served model's items are in the order of their keys
    described = zip(ids.tolist(), interactions.topics.tolist(), strict=True)
    run.feed([item(name, number // 5, [topic], 60) for number, (name, topic) in enumerate(described)], batch=20_000)
    histories = ids[interactions.items.reshape(-1, HISTORY)[:QUERIES]].tolist()
    turns = [encode([watch(user, names[at], at) for user, names in enumerate(histories)]) for at in range(HISTORY)]
    if model:
        manifest = Manifest(kind="candidates", examples=0, trained_until_ms=0, skewness=0, metrics={})
        tensors = model.tensors() | {"user_keys": np.arange(model.n_users), "item_keys": np.sort(keys)}
        run.engine.serving.swap(None, ServedCandidates(manifest, tensors))
    warm_up(run.engine)
    times = []
    for at, lines in enumerate(turns):
        began = time.perf_counter()
        sum(1 for _ in run.pipeline.process([Chunk("timed", lines, range(at * QUERIES, (at + 1) * QUERIES))], NOW_MS))
        times.append(time.perf_counter() - began)
    return float(np.median(times[-10:])) / QUERIES * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args = parser.parse_args()
    torch.set_num_threads(1)

    print(f"{'kind':8}{'items':>10}{'build, s':>10}{'us a row':>10}{'us alone':>10}{'a slate':>10}{'of exact top':>14}")
    for kind in args.kinds:
        for n_items in args.items:
            rng = np.random.default_rng(0)
            interactions, config, found = simulate(n_items, rng), CandidateModelConfig(kind="edua"), "-"
            if kind == "catalog":
                print(f"{kind:8}{n_items:10,}{microseconds_a_slate(None, interactions):40.0f}", flush=True)
                continue
            if kind == "blend":
                began = time.perf_counter()
                # The cost of retrieval does not depend on how long EDUA trained.
                model = train_candidate_model(interactions, CandidateModelConfig(edua=EduaConfig(max_steps=10)))
                seconds = time.perf_counter() - began
            else:
                edua = simulated_edua(n_items, config.edua, rng)
                began = time.perf_counter()
                model = serve_edua(edua, interactions, config)
                seconds = time.perf_counter() - began
                exact = serve_edua(edua, interactions, CandidateModelConfig(index_from_items=n_items + 1))
                pairs = zip(*(retrieve(each, interactions, 0, BATCH) for each in (model, exact)), strict=True)
                found = f"{np.mean([np.isin(best, got).mean() for got, best in pairs]):.1%}"
            batched, alone = (microseconds_a_row(model, interactions, rows) for rows in (BATCH, 1))
            slate = microseconds_a_slate(model, interactions)
            print(
                f"{kind:8}{n_items:10,}{seconds:10.0f}{batched:10.0f}{alone:10.0f}{slate:10.0f}{found:>14}", flush=True
            )


if __name__ == "__main__":
    main()
