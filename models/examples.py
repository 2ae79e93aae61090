"""Training examples: the very row that a prior was computed from, labelled by what the user consumed next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from slatewise.features.compiled import Array
from slatewise.features.events import CONSUMED
from slatewise.features.intents import CREATOR, EXPLORATION
from slatewise.features.keys import NO_KEY, look_up
from slatewise.features.moments import LABEL_SHARES
from slatewise.features.profile import FEATURES
from slatewise.models.priors import Heads

_LEAST_LIKELIHOOD = 1e-7


class Examples(NamedTuple):
    """In the order of their labels' times."""

    features: Array  # f4[n, FEATURES]
    evidence: Array  # f4[n, families]
    explored: Array  # i1[n]
    label_keys: Array  # i8[n, families]
    label_shares: Array  # f4[n, families, LABEL_SHARES]
    labelled: Array  # bool[n, families]
    times_ms: Array  # i8[n]: of the label
    rows: Array  # i8[n]: of the features, in the log's table

    def part(self, rows: slice | Array) -> "Examples":
        return Examples(*(column[rows] for column in self))


def example_columns(families: Sequence[str]) -> list[str]:
    of_families = [f"{kind}:{family}" for family in families for kind in ("evidence", "label", "shares")]
    return [
        *FEATURES,
        *of_families,
        "user_key",
        "item_key",
        "slate_key",
        "from_slate",
        "explored",
        "outcome",
        "time_ms",
    ]


def _first_match(keys: Array, wanted: Array) -> Array:
    distinct, first = np.unique(keys, return_index=True)
    matches: Array = np.append(first, -1)[look_up(distinct, wanted)]
    return matches


def _pair_rows(table: pa.Table) -> tuple[Array, Array, Array]:
    """(rows of features, rows of their labels, whether no other consumed watch came between)."""
    users, sequences, slates, from_slates = (
        table[name].to_numpy() for name in ("user_key", "lifetime_watches", "slate_key", "from_slate")
    )
    watches = np.flatnonzero(table["outcome"].to_numpy() == CONSUMED)
    # A watch that names its slate labels that slate's row.
    naming, slated = watches[from_slates[watches] != NO_KEY], np.flatnonzero(slates != NO_KEY)
    named = np.append(slated, -1)[_first_match((users ^ slates)[slated], (users ^ from_slates)[naming])]
    naming, named = naming[named >= 0], named[named >= 0]
    following = _first_match((users + sequences)[watches], users + sequences + 1)
    following[named] = -1
    others = np.flatnonzero(following >= 0)
    rows, labels = np.append(others, named), np.append(watches[following[others]], naming)
    order = np.argsort(labels, kind="stable")
    rows, labels = rows[order], labels[order]
    return rows, labels, sequences[labels] == sequences[rows] + 1


def _column(table: pa.Table, name: str, rows: Array) -> Array:
    """0 where a part was logged before its family was added."""
    values: Array = table[name].fill_null(0).to_numpy()[rows] if name in table.column_names else np.zeros(len(rows))
    return values


def labelled_families(label_keys: Array, explored: Array) -> Array:
    """bool[n, families]. The creators' head chooses among familiar ones only."""
    labelled: Array = label_keys != NO_KEY
    labelled[:, EXPLORATION] = explored >= 0
    labelled[:, CREATOR] &= explored == 0
    return labelled


def make_examples(table: pa.Table, families: Sequence[str]) -> Examples:
    """`table` has the `example_columns` of the feature log, in time order."""
    rows, labels, is_next = _pair_rows(table)
    features = np.empty((len(rows), len(FEATURES)), np.float32)
    for number, name in enumerate(FEATURES):
        features[:, number] = table[name].to_numpy()[rows]
    evidence = np.empty((len(rows), len(families)), np.float32)
    keys, shares = np.empty(evidence.shape, np.int64), np.zeros((*evidence.shape, LABEL_SHARES), np.float32)
    for number, family in enumerate(families):
        evidence[:, number] = _column(table, f"evidence:{family}", rows)
        keys[:, number] = _column(table, f"label:{family}", labels)
        if number != EXPLORATION and len(known := np.flatnonzero(keys[:, number])):
            flat = table[f"shares:{family}"].take(labels[known]).combine_chunks().flatten()
            shares[known, number] = flat.to_numpy().reshape(-1, LABEL_SHARES)
    explored = table["explored"].to_numpy()[labels]
    # A label's shares are of the history just before it, which is the row's own only if nothing came between.
    labelled = labelled_families(keys * is_next[:, None], explored)
    return Examples(features, evidence, explored, keys, shares, labelled, table["time_ms"].to_numpy()[labels], rows)


def label_likelihoods(heads: Heads, examples: Examples, popularity: Array) -> Array:
    """f8[n, families]: the probability given to each label. `popularity` is that of `label_keys`."""
    shares = np.concatenate([examples.label_shares, popularity[:, :, None]], axis=2)
    likelihoods = (heads.mixtures * shares).sum(axis=2)
    likelihoods[:, EXPLORATION] = np.where(examples.explored == 1, heads.explore, 1 - heads.explore)
    clipped: Array = np.maximum(likelihoods, _LEAST_LIKELIHOOD)
    return clipped


def log_losses(heads: Heads, examples: Examples, popularity: Array) -> Array:
    """f8[families]: the mean over each family's labelled examples, or 0 where it has none."""
    losses = -np.log(label_likelihoods(heads, examples, popularity)) * examples.labelled
    means: Array = losses.sum(axis=0) / np.maximum(examples.labelled.sum(axis=0), 1)
    return means
