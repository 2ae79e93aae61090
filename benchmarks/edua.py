"""Train a candidate model on a data set laid out like the EDUA authors' Music split, and measure its top 10.

DIR holds train.csv and test.csv (user_id,item_id) and item_category.csv (item_id,category_id).
"""

import argparse
import csv
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse

from slatewise.features.compiled import Array
from slatewise.models.candidate_model import CandidateModelConfig, train_candidate_model
from slatewise.models.dense import Family, diversify
from slatewise.models.ease import Ease
from slatewise.models.edua import EduaConfig
from slatewise.models.interactions import Interactions

SLATE_SIZE = 10
CANDIDATES = 100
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
#: The user's topic counts over each topic's share of relevance, or the same belief in every topic.
PRIORS = ("history", "even")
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
    known, unknown = (
        Interactions(*_group(rows, user_ids, item_ids), None, *topics) for rows in (train, test)
    )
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


def ease_candidates(train: Interactions) -> tuple[Array, Array]:
    scores = Ease.fit(train, l2=100).scores(train.user_starts, train.items)
    scores[train.edge_users(), train.items] = scores.min() - 1
    items = np.argsort(-scores, axis=1)[:, :CANDIDATES]
    return items, np.take_along_axis(scores, items, axis=1).clip(min=0)


def diversified(train: Interactions, items: Array, scores: Array, prior: str) -> Array:
    """int[users, SLATE_SIZE]: the candidates (items, scores: [users, CANDIDATES]) by topic intents."""
    topics = train.item_topics().toarray()
    alignment = topics / np.maximum(topics.sum(axis=1, keepdims=True), 1)
    counts = train.user_items() @ alignment + 2 * alignment.mean(axis=0)
    slates = np.full((len(items), SLATE_SIZE), -1)
    for user, found in enumerate(items >= 0):
        candidates, relevance = items[user, found], scores[user, found]
        if prior == "history":
            family = Family(alignment[candidates], counts[user] / counts[user].sum(), gamma=1.5)
            order = diversify(relevance, [family], SLATE_SIZE, divide_by="mass")
        else:
            family = Family(alignment[candidates], np.ones(topics.shape[1]), gamma=1.5)
            order = diversify(relevance, [family], SLATE_SIZE, divide_by="nothing")
        slates[user, : len(order)] = candidates[order]
    return slates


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
    parser.add_argument("--diversify", action="store_true", help="the default blend, then the diversifier")
    parser.add_argument("--prior", choices=PRIORS, default="history", help="the topic beliefs behind --out")
    parser.add_argument("--without", choices=PARTS, help="leave out one part of EDUA")
    parser.add_argument("--validation", action="store_true", help="judge on a held-out tenth of train.csv")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)

    split = read_split(args.folder, args.validation)
    train = split.train
    settings = ({} if args.diversify else FULL_SIZE) | ({args.without: False} if args.without else {})
    config = CandidateModelConfig(kind="blend" if args.diversify else "edua", edua=EduaConfig(**settings))

    def report(name: str, items: Array, scores: Array, seconds: float) -> Array:
        slates = items[:, :SLATE_SIZE]
        print_row(name, split, slates, seconds)
        if args.diversify:
            by_prior = {prior: diversified(train, items, scores, prior) for prior in PRIORS}
            for prior, slates in by_prior.items():
                print_row(f"{name}, diversified, {prior} prior", split, slates, seconds)
            return by_prior[args.prior]
        return slates

    print(f"{'':44}{'Recall@10':>10}{'ILD':>8}{'F':>8}{'train, s':>10}")
    began = time.perf_counter()
    report("EASE", *ease_candidates(train), time.perf_counter() - began)
    began = time.perf_counter()
    model = train_candidate_model(train, config, args.seed)
    seconds = time.perf_counter() - began
    candidates = model.retrieve(train.user_starts, train.items, np.arange(train.n_users), CANDIDATES)
    slates = report(config.kind + (f" without {args.without}" if args.without else ""), *candidates, seconds)

    if args.out:
        with args.out.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("user_id", "item_id"))
            for user_id, slate in zip(split.user_ids, slates, strict=True):
                writer.writerows((user_id, item_id) for item_id in split.item_ids[slate[slate >= 0]])


if __name__ == "__main__":
    main()
