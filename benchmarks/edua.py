"""Train a candidate model on a data set laid out like the EDUA authors' Music split, and measure its top 10.

DIR holds train.csv and test.csv (user_id,item_id) and item_category.csv (item_id,category_id).
"""

import argparse
import csv
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import orjson
import torch
from scipy import sparse

from slatewise.features.compiled import Array
from slatewise.features.keys import id_keys
from slatewise.models.candidate_model import CandidateModelConfig, train_candidate_model
from slatewise.models.ease import Ease
from slatewise.models.edua import EduaConfig
from slatewise.models.files import Manifest
from slatewise.models.interactions import Interactions
from slatewise.models.served_candidates import ServedCandidates, to_interactions
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.engine import Result
from slatewise.workers.replay import Replay

SLATE_SIZE = 10
VALIDATION_SHARE = 0.1
#: EDUA alone gets a larger network and more time than it does inside the blend.
FULL_SIZE: dict[str, Any] = {
    "dimensions": 128,
    "negatives": 512,
    "neighbours": 12,
    "epochs": 14,
    "margin": 5,
    "softness": 0.42,
    "learning_rate": 0.008,
}
PARTS = ("adaptive_branch", "two_way", "diversity_relation")


@dataclass(frozen=True)
class Split:
    """What a model trains on, and what it is judged on."""

    train: Interactions
    wanted: sparse.csr_array | None
    """float32[users, items]."""
    user_ids: Array
    item_ids: Array


def read_split(folder: Path, on_validation: bool) -> Split:
    """With `on_validation`, test.csv is never opened: a part of train.csv stands in for it."""
    train, categories = _read_pairs(folder / "train.csv"), _read_pairs(folder / "item_category.csv")
    has_test = not on_validation and (folder / "test.csv").exists()
    test = _read_pairs(folder / "test.csv") if has_test else train[:0]
    user_ids = np.unique(np.r_[train[:, 0], test[:, 0]])
    item_ids = np.unique(np.r_[train[:, 1], test[:, 1], categories[:, 0]])
    topics = _group(categories, item_ids, np.unique(categories[:, 1]))
    known, unknown = (Interactions(*_group(rows, user_ids, item_ids), None, *topics) for rows in (train, test))
    if on_validation:
        held_out = np.random.default_rng(0).random(len(known.items)) < VALIDATION_SHARE
        known, unknown = known.select(~held_out), known.select(held_out)
    return Split(known, unknown.user_items() if len(unknown.items) else None, user_ids, item_ids)


def _read_pairs(path: Path) -> Array:
    return np.loadtxt(path, str, delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2)


def _group(pairs: Array, row_ids: Array, column_ids: Array) -> tuple[Array, Array]:
    rows, columns = np.searchsorted(row_ids, pairs[:, 0]), np.searchsorted(column_ids, pairs[:, 1])
    order = np.argsort(rows, kind="stable")
    return np.searchsorted(rows[order], np.arange(len(row_ids) + 1)), columns[order].astype(np.int32)


def ease_slates(train: Interactions) -> Array:
    scores = Ease.fit(train, l2=100).scores(train.user_starts, train.items)
    scores[train.edge_users(), train.items] = scores.min() - 1
    return np.argsort(-scores, axis=1)[:, :SLATE_SIZE]


class Pipeline(Replay):
    """The product itself, told the training data as a stream in random order, and then asked for each slate."""

    def __init__(self, split: Split, folder: Path, seed: int) -> None:
        self._split = split
        self._slates: list[list[int]] = []
        self._defaults = make_settings(
            {"data_dir": folder, "slates.on_watch": False, "training.candidates.enabled": False}
        )
        super().__init__(self._defaults, self._keep, store=make_memory_store(self._defaults))
        train = split.train
        topics = np.split(train.topics, train.topic_starts[1:-1])
        users, order = train.edge_users(), np.random.default_rng(seed).permutation(len(train.items))
        self._send("items", ({"type": "item", "item_id": n, "topics": of.tolist()} for n, of in enumerate(topics)))
        pairs = zip(users[order].tolist(), train.items[order].tolist(), strict=True)
        self._send(
            "watches",
            ({"type": "watch", "user_id": u, "item_id": i, "timestamp": at} for at, (u, i) in enumerate(pairs)),
        )
        self.train("intent")

    def serve(self, config: CandidateModelConfig, seed: int) -> None:
        """Trained here, since the trainer would take the stream's made-up order for a real one."""
        train = self._split.train
        users, items = (id_keys([str(n) for n in numbers.tolist()]) for numbers in (train.edge_users(), train.items))
        interactions, user_keys, item_keys = to_interactions(users, items, None, self.engine.catalog)
        tensors = train_candidate_model(interactions, config, seed).tensors()
        manifest = Manifest(kind="candidates", examples=len(items), trained_until_ms=1 << 60, skewness=0, metrics={})
        served = ServedCandidates(manifest, tensors | {"user_keys": user_keys, "item_keys": item_keys})
        self.engine.serving.swap(self.loader.intent, served)

    def slates(self) -> Array:
        """int[users, SLATE_SIZE]. The history keeps 200 items, so the requests exclude the rest."""
        train, self._slates = self._split.train, []
        known = np.split(train.items, train.user_starts[1:-1])
        head = {"type": "request", "timestamp": len(train.items)}
        excluded = [items.tolist() if len(items) > self._defaults.state.history else None for items in known]
        self._send("requests", (head | {"user_id": user, "exclude": items} for user, items in enumerate(excluded)))
        return np.array([slate + [-1] * (SLATE_SIZE - len(slate)) for slate in self._slates])

    def _send(self, source: str, messages: Iterable[dict[str, Any]]) -> None:
        lines = list(map(orjson.dumps, messages))
        self.play(source, [(list(range(1, len(lines) + 1)), lines)])

    def _keep(self, result: Result) -> None:
        self._slates += [list(map(int, orjson.loads(slate.value)["item_ids"])) for slate in result.slates]


def print_row(name: str, split: Split, slates: Array, seconds: float) -> None:
    """Recall is hits over a user's wanted items. ILD is the share of pairs with no category in common."""
    topics = split.train.item_topics().toarray()[slates]
    first, second = np.triu_indices(slates.shape[1], 1)
    ild = np.mean((topics @ topics.transpose(0, 2, 1))[:, first, second] == 0)
    recall = np.nan
    if split.wanted is not None:
        hits = split.wanted[np.arange(len(slates))[:, None], slates].toarray() * (slates >= 0)
        wanted = split.wanted.sum(axis=1)
        recall = np.mean(hits.sum(axis=1)[wanted > 0] / wanted[wanted > 0])
    print(f"{name:44}{recall:10.4f}{ild:8.4f}{2 * recall * ild / (recall + ild):8.4f}{seconds:10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, help="write user_id,item_id rows, ten a user, best first")
    parser.add_argument("--diversify", action="store_true", help="the product's whole default pipeline")
    parser.add_argument("--without", choices=PARTS, help="leave out one part of EDUA")
    parser.add_argument("--validation", action="store_true", help="judge on a held-out tenth of train.csv")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)

    split = read_split(args.folder, args.validation)
    train = split.train
    settings = ({} if args.diversify else FULL_SIZE) | ({args.without: False} if args.without else {})
    config = CandidateModelConfig(kind="blend" if args.diversify else "edua", edua=EduaConfig(**settings))

    print(f"{'':44}{'Recall@10':>10}{'ILD':>8}{'F':>8}{'train, s':>10}")
    began = time.perf_counter()
    print_row("EASE", split, ease_slates(train), time.perf_counter() - began)
    began = time.perf_counter()
    if args.diversify:
        with TemporaryDirectory() as folder, Pipeline(split, Path(folder), args.seed) as pipeline:
            pipeline.serve(config, args.seed)
            name, seconds, slates = "the default pipeline", time.perf_counter() - began, pipeline.slates()
    else:
        model = train_candidate_model(train, config, args.seed)
        name, seconds = ("EDUA" + (f" without {args.without}" if args.without else ""), time.perf_counter() - began)
        slates, _ = model.retrieve(train.user_starts, train.items, np.arange(train.n_users), SLATE_SIZE)
    print_row(name, split, slates, seconds)

    if args.out:
        with args.out.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("user_id", "item_id"))
            for user_id, slate in zip(split.user_ids, slates, strict=True):
                writer.writerows((user_id, item_id) for item_id in split.item_ids[slate[slate >= 0]])


if __name__ == "__main__":
    main()
