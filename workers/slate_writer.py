"""Slates as JSON. A test holds this output to the `Slate` model, which would be too slow to build here."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson
from pydantic_core import to_json

from slatewise.features.arrays import ranges
from slatewise.features.catalog import Catalog
from slatewise.features.messages import MAX_MESSAGE_BYTES, Request
from slatewise.features.moments import Moments
from slatewise.models.composing import Workspace
from slatewise.models.gathering import SOURCES
from slatewise.models.reranker import Reranked
from slatewise.workers.batches import DeadLetter, Headers, Question
from slatewise.workers.slate_text import SlateText

_JSON_OPTIONS = orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
#: Leaves room for the key and headers within a broker's default limit.
_MAX_SLATE_BYTES = MAX_MESSAGE_BYTES - 16_384


class OutgoingSlate(NamedTuple):
    user_id: str
    value: bytes
    is_answer: bool  # to a request
    headers: Headers  # of the event's record


class SlateWriter:
    def __init__(self, catalog: Catalog, variant_names: Sequence[str | None]) -> None:
        self._catalog, self._variant_names = catalog, variant_names
        self._text = SlateText(catalog)

    def write(
        self,
        questions: Sequence[Question],
        slate_ids: Sequence[str],
        moments: Moments,
        reranked: Reranked,
        model_version: str,
    ) -> tuple[list[OutgoingSlate], list[DeadLetter]]:
        """`questions` and `slate_ids` are parallel to the jobs. A slate too large to send is a dead letter."""
        slates: list[OutgoingSlate] = []
        dead_letters: list[DeadLetter] = []
        if not questions:
            return slates, dead_letters
        jobs, events = reranked.jobs, reranked.jobs["event"]
        sequences = moments.profiles["lifetime_watches"][events].astype(np.int64)
        numbers = (jobs["source"], jobs["variant"], sequences, moments.profiles["score"][events])
        texts = self._text.item_ids(reranked), self._text.priors(reranked.tops, events)
        rows = zip(questions, slate_ids, *texts, *map(np.ndarray.tolist, numbers), strict=True)
        for question, slate_id, item_ids, priors, source, variant, sequence, score in rows:
            message = question.message
            slate: dict[str, Any] = {
                "type": "slate",
                "slate_id": slate_id,
                "user_id": message.user_id,
                "timestamp": message.timestamp,
                "sequence": sequence,
                "trigger": message.type,
                "item_ids": item_ids,
                "source": SOURCES[source],
                "model_version": model_version,
                "priors": priors,
                "diversity_score": score,
            }
            if self._variant_names[variant]:
                slate["variant"] = self._variant_names[variant]
            if type(message) is Request:
                if message.context is not None:
                    slate["context"] = orjson.Fragment(to_json(message.context, inf_nan_mode="null"))
                if question.error:
                    slate["error"] = question.error
                elif message.explain:
                    slate["explanation"] = self._explain(
                        orjson.loads(orjson.dumps(item_ids)), reranked.redo(len(slates))
                    )
            value = orjson.dumps(slate, option=_JSON_OPTIONS)
            if len(value) > _MAX_SLATE_BYTES:
                reason = f"its slate would have {len(value):,} bytes; the limit is 1 MiB"
                if not question.error:
                    dead_letters.append(DeadLetter(question.source, question.offset, "limit", reason))
                slate |= {"item_ids": [], "context": None, "explanation": None, "error": question.error or reason}
                value = orjson.dumps(slate, option=_JSON_OPTIONS)
            slates.append(OutgoingSlate(message.user_id, value, type(message) is Request, question.headers))
        return slates, dead_letters

    def _explain(self, item_ids: list[str], work: Workspace) -> list[dict[str, Any]]:
        count, chosen, pool = work.counts[0], work.slate[: len(item_ids)], work.pool
        ranks = np.empty(count, np.int64)
        ranks[np.argsort(-pool.scores[:count], kind="stable")] = np.arange(1, count + 1)
        starts, ends = pool.starts[chosen], pool.starts[chosen + 1]
        served = ranges(starts, ends - starts)
        alignments = pool.alignments.take(served)
        parts = (alignments["family"], work.pool_intents[alignments["intent"]], work.scratch.seen_beliefs[served])
        entries = zip(*map(np.ndarray.tolist, parts), strict=True)
        families, names, placements = self._catalog.families, self._catalog.intent_names, []
        numbers = (ranks[chosen], ends - starts, work.gathered.wishes[chosen])
        for item_id, rank, intent_count, wish in zip(item_ids, *map(np.ndarray.tolist, numbers), strict=True):
            beliefs: dict[str, dict[str, float]] = {}
            for family, intent, belief in islice(entries, intent_count):
                beliefs.setdefault(families[family], {})[names[intent]] = belief
            intents = {family: list(named) for family, named in beliefs.items()}
            placement = {"item_id": item_id, "original_rank": rank, "intents": intents, "beliefs": beliefs}
            placements.append(placement | {"pinned": True} if wish >= 0 else placement)
        return placements
