"""Train an intent model on the feature log, and judge it on the newest examples, which it has not seen."""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from slatewise.features.catalog import Catalog
from slatewise.features.compiled import Array
from slatewise.features.events import CONSUMED
from slatewise.features.intents import CREATOR, EXPLORATION
from slatewise.features.keys import look_up
from slatewise.features.profile import FEATURES
from slatewise.models import diversity, metrics
from slatewise.models.dcn import INPUTS, DeepCrossNetwork, to_anchors, to_inputs
from slatewise.models.examples import Examples, log_losses, make_examples
from slatewise.models.files import Contender, Manifest
from slatewise.models.intent_model import NETWORK, IntentDetails, IntentModel
from slatewise.models.popularity import measure_popularity
from slatewise.models.priors import Heads, heads_from_counts

_BATCH = 512
_EPOCHS = 4
#: A warm start needs no more passes than this over what is new.
_PASSES_OVER_NEW = 12
_LEAST_STEPS = 60
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.3
#: The oldest example is drawn this much as often as the newest, so that the model follows change.
_OLDEST_WEIGHT = 0.1
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.3, 50_000
_LEAST_EXAMPLES = 100
_ROWS_TO_STANDARDISE = 100_000
_LEAST_SHARE = 1e-9


def counts_heads(examples: Examples) -> Heads:
    return heads_from_counts(examples.features[:, FEATURES.index("repeat_slow")], examples.evidence)


def _recency_weights(count: int) -> Array:
    return np.geomspace(_OLDEST_WEIGHT, 1, count)


def _count_popularity(examples: Examples) -> tuple[Array, Array, Array]:
    """(sorted intent keys, each one's share of its family, f4[n, families]: each label's share without itself)."""
    counted = examples.labelled.copy()
    counted[:, [EXPLORATION, CREATOR]] = False
    # Several rows may share one label, which must be left out of its own share altogether.
    weights = counted * _recency_weights(len(counted))[:, None]
    weights /= np.maximum(weights.sum(axis=0), _LEAST_SHARE)
    keys = np.unique(examples.label_keys[counted])
    places = look_up(keys, examples.label_keys)
    shares = np.bincount(places[counted], weights[counted], len(keys))
    own = np.zeros(weights.shape)
    for family in range(weights.shape[1]):
        _, label = np.unique(examples.times_ms ^ examples.label_keys[:, family], return_inverse=True)
        own[:, family] = np.bincount(label, weights[:, family])[label]
    return keys, shares, np.maximum(np.append(shares, 0)[places] - own, 0).astype(np.float32)


def _loss(network: DeepCrossNetwork, batch: Examples, popularity: Array) -> Tensor:
    columns = (
        to_inputs(batch.features, batch.evidence),
        *to_anchors(counts_heads(batch), batch.evidence),
        batch.explored.clip(0).astype(np.float32),
        np.concatenate([batch.label_shares, popularity[:, :, None]], axis=2),
        batch.labelled,
    )
    inputs, explore_anchor, mixture_anchors, explored, shares, labelled = map(torch.from_numpy, columns)
    explore_logits, logits = network(inputs, explore_anchor, mixture_anchors)
    explore_losses = functional.binary_cross_entropy_with_logits(explore_logits, explored, reduction="none")
    mixture_losses = -((logits.softmax(dim=2) * shares).sum(dim=2) + _LEAST_SHARE).log()
    losses = torch.cat([explore_losses[:, None], mixture_losses[:, 1:]], dim=1)
    return (losses * labelled).sum() / len(inputs)


def _fit(
    network: DeepCrossNetwork, examples: Examples, popularity: Array, steps: int, rng: np.random.Generator
) -> None:
    sample = examples.part(slice(None, None, max(len(popularity) // _ROWS_TO_STANDARDISE, 1)))
    network.standardise_like(to_inputs(sample.features, sample.evidence))
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=steps, pct_start=0.15)
    chances = _recency_weights(len(popularity)).cumsum()
    for _ in range(steps):
        rows = np.searchsorted(chances, rng.random(_BATCH) * chances[-1])
        optimizer.zero_grad()
        _loss(network, examples.part(rows), popularity[rows]).backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def _losses_of(model: IntentModel | None, examples: Examples) -> Array:
    if model is None:
        return log_losses(counts_heads(examples), examples, np.zeros(examples.label_keys.shape))
    heads = model.heads(examples.features, examples.evidence)
    return log_losses(heads, examples, model.popularity.shares(examples.label_keys))


def train_intent_model(
    table: pa.Table, catalog: Catalog, serving: IntentModel | None, new_watches: int, seed: int = 0
) -> Contender | None:
    """None if there are too few examples. `new_watches` were logged since the last training."""
    families = catalog.families
    examples = make_examples(table, families)
    if len(examples.rows) < _LEAST_EXAMPLES:
        return None
    is_watch = table["outcome"].to_numpy() == CONSUMED
    new = min(len(examples.rows), len(examples.rows) * max(new_watches, _LEAST_EXAMPLES) // int(is_watch.sum()))
    split = len(examples.rows) - min(int(_HELD_OUT_SHARE * max(new, _LEAST_EXAMPLES)), _MOST_HELD_OUT)
    earlier, newest = examples.part(slice(split)), examples.part(slice(split, None))

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = (
            copy.deepcopy(serving.network).float().requires_grad_() if serving else DeepCrossNetwork(len(families))
        )
    intent_keys, popularity, label_popularity = _count_popularity(earlier)
    draws = min(_EPOCHS * split, _PASSES_OVER_NEW * new) if serving else _EPOCHS * split
    _fit(network, earlier, label_popularity, max(draws // _BATCH, _LEAST_STEPS), np.random.default_rng([seed, split]))

    users, sizes, scores = (table[name].to_numpy()[is_watch] for name in ("user_key", "sample_size", "score"))
    tensors = {NETWORK + name: tensor.numpy() for name, tensor in network.state_dict().items()}
    tensors |= measure_popularity(table["item_key"].to_numpy()[is_watch], intent_keys, popularity, catalog)._asdict()
    tensors["percentiles"] = diversity.percentile_table(users, sizes, scores)
    details = IntentDetails(
        inputs=INPUTS,
        families=tuple(families),
        served=tuple(families),
        length_cuts_s=catalog.terciles() if catalog.has_durations else None,
    )
    manifest = Manifest(
        kind="intent",
        parent=serving.version if serving else None,
        examples=split,
        trained_until_ms=earlier.times_ms[-1],
        skewness=diversity.domain_skewness(users, scores),
        metrics={},
        details=details.model_dump(),
    )
    return _judge(IntentModel(manifest, tensors, families), serving, newest, families)


def _judge(model: IntentModel, serving: IntentModel | None, newest: Examples, families: Sequence[str]) -> Contender:
    """A head is served only if it beats the counts prior, and the model only if it beats the serving one."""
    losses, counts_losses, serving_losses = (_losses_of(rival, newest) for rival in (model, None, serving))
    beats_counts = losses < counts_losses
    manifest = model.manifest
    manifest.details["served"] = [family for family, beats in zip(families, beats_counts, strict=True) if beats]
    for number, family in enumerate(families):
        manifest.metrics[family] = {
            "examples": newest.labelled[:, number].sum(),
            "log_loss": losses[number],
            "counts_log_loss": counts_losses[number],
            "serving_log_loss": serving_losses[number],
        }
    known = newest.part(newest.labelled[:, EXPLORATION])
    explore = model.heads(known.features, known.evidence).explore
    measured = {
        "auc": metrics.auc(explore, known.explored),
        "calibration_error": metrics.calibration_error(explore, known.explored),
    }
    manifest.metrics[families[EXPLORATION]] |= {name: value for name, value in measured.items() if np.isfinite(value)}
    # Each head counts by how often it has a label.
    weights = newest.labelled.mean(axis=0)
    ours, theirs = np.where(beats_counts, losses, counts_losses) @ weights, serving_losses @ weights
    is_sound = all(np.isfinite(tensor).all() for tensor in model.tensors.values())
    return Contender(
        manifest, model.tensors, bool(is_sound and ours < theirs), f"log loss {ours:.4f} against {theirs:.4f}"
    )
