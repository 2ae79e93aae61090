"""Slates as JSON. A test holds this output to the `Slate` model, which would be too slow to build here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from pydantic_core import to_json

from slatewise.features.catalog import Catalog
from slatewise.features.messages import MAX_MESSAGE_BYTES, Request
from slatewise.features.moments import Moments
from slatewise.models.composing import Workspace
from slatewise.models.gathering import SOURCES
from slatewise.models.reranker import Reranked, Reranker
from slatewise.workers.batches import DeadLetter, Headers, Question

_PRIORS_SHOWN = 3
_DECIMALS = 4
_JSON_OPTIONS = orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
#: Leaves room for the key and headers within a broker's default limit.
_MAX_SLATE_BYTES = MAX_MESSAGE_BYTES - 16_384


class OutgoingSlate(NamedTuple):
    user_id: str
    value: bytes
    is_answer: bool  # to a request
    headers: Headers  # of the event's record


def write_slates(
    questions: Sequence[Question],
    slate_ids: Sequence[str],
    named_ids: list[str],
    moments: Moments,
    reranked: Reranked,
    reranker: Reranker,
    catalog: Catalog,
    dead_letters: list[DeadLetter],
) -> list[OutgoingSlate]:
    """`questions` and `slate_ids` are parallel to the jobs, and `named_ids` to the supply's keys."""
    jobs, composed, names, catalog_ids = reranked.jobs, reranked.composed, catalog.intent_names, catalog.ids
    ends = composed.lengths.cumsum().tolist()
    item_ids = [named_ids[at] if at >= 0 else catalog_ids[~at] for at in composed.items[: ends[-1]].tolist()]
    tops = composed.tops[jobs["event"], :, :_PRIORS_SHOWN]
    families, model_version, variants = catalog.families, reranker.model_version, reranker.experiment.names
    slates, start = [], 0
    for job, (question, slate_id, end, source, variant, sequence, score, intents, probabilities) in enumerate(
        zip(
            questions,
            slate_ids,
            ends,
            jobs["source"].tolist(),
            jobs["variant"].tolist(),
            moments.profiles["lifetime_watches"][jobs["event"]].astype(np.int64).tolist(),
            moments.profiles["score"][jobs["event"]].tolist(),
            tops["intent"].tolist(),
            tops["probability"].round(_DECIMALS).tolist(),
            strict=True,
        )
    ):
        message = question.message
        slate: dict[str, Any] = {
            "type": "slate",
            "slate_id": slate_id,
            "user_id": message.user_id,
            "timestamp": message.timestamp,
            "sequence": sequence,
            "trigger": message.type,
            "item_ids": item_ids[start:end],
            "source": SOURCES[source],
            "model_version": model_version,
            "priors": {
                family: {names[intent]: p for intent, p in zip(its, ps, strict=False) if intent >= 0}
                for family, its, ps in zip(families, intents, probabilities, strict=False)
            },
            "diversity_score": score,
        }
        start = end
        if variants[variant]:
            slate["variant"] = variants[variant]
        if is_answer := type(message) is Request:
            if message.context is not None:
                slate["context"] = orjson.Fragment(to_json(message.context, inf_nan_mode="null"))
            if question.error:
                slate["error"] = question.error
            elif message.explain:
                slate["explanation"] = _explain(
                    slate["item_ids"], reranker.redo(moments, reranked, job), catalog
                )
        value = orjson.dumps(slate, option=_JSON_OPTIONS)
        if len(value) > _MAX_SLATE_BYTES:
            reason = f"its slate would have {len(value):,} bytes; the limit is 1 MiB"
            if not question.error:
                dead_letters.append(DeadLetter(question.source, question.offset, "limit", reason))
            slate |= {"item_ids": [], "context": None, "explanation": None, "error": question.error or reason}
            value = orjson.dumps(slate, option=_JSON_OPTIONS)
        slates.append(OutgoingSlate(message.user_id, value, is_answer, question.headers))
    return slates


def _explain(item_ids: list[str], work: Workspace, catalog: Catalog) -> list[dict[str, Any]]:
    count, chosen, pool = work.candidates[0], work.slate[: len(item_ids)], work.pool
    ranks = np.empty(count, np.int64)
    ranks[np.argsort(-pool.scores[:count], kind="stable")] = np.arange(1, count + 1)
    used = pool.alignments[: pool.starts[count]]
    families, intents = used["family"], work.pool_intents[used["intent"]]
    places = (ranks[chosen], pool.starts[chosen], pool.starts[chosen + 1], work.gathered.wishes[chosen])
    placements = []
    for item_id, rank, start, end, wish in zip(item_ids, *(part.tolist() for part in places), strict=True):
        beliefs: dict[str, dict[str, float]] = {}
        served = (families[start:end], intents[start:end], work.scratch.seen_beliefs[start:end])
        for family, intent, belief in zip(*(part.tolist() for part in served), strict=True):
            beliefs.setdefault(catalog.families[family], {})[catalog.intent_names[intent]] = belief
        served_names = {family: list(named) for family, named in beliefs.items()}
        placement = {"item_id": item_id, "original_rank": rank, "intents": served_names, "beliefs": beliefs}
        placements.append(placement | {"pinned": True} if wish >= 0 else placement)
    return placements
