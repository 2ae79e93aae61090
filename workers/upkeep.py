"""A worker's background work, done in slices between batches: models, refreshed priors, expiry and gauges."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator

import numpy as np

from slatewise.features.events import OUTCOMES
from slatewise.models.files import KINDS, NO_MODEL
from slatewise.models.loading import ModelLoader
from slatewise.models.metrics import intra_list_distance
from slatewise.workers import metrics
from slatewise.workers.checkpoint import Pipeline
from slatewise.workers.engine import Result
from slatewise.workers.settings import Settings

logger = logging.getLogger(__name__)

_REFRESHED_PER_TICK = 500


class Upkeep:
    def __init__(self, settings: Settings, pipeline: Pipeline, loader: ModelLoader) -> None:
        self._settings, self._pipeline, self._loader = settings, pipeline, loader
        self._to_refresh: list[str] = []
        self._being_refreshed: list[str] = []
        self._sweep: Iterator[dict[str, bytes]] = iter(())
        self._next_sweep_s = 0.0
        self._served: dict[str, str] = {}
        self._outcomes = np.zeros(len(OUTCOMES), np.int64)
        self._slates = self._conflicts = 0
        self._sample: Result | None = None

    async def poll_models(self) -> None:
        """Loading happens in a thread, and the old models serve until it is done."""
        while True:
            await asyncio.sleep(self._settings.models.poll_interval.total_seconds())
            try:
                await asyncio.to_thread(self._loader.update_all)
            except Exception as error:  # each storage library has errors of its own
                logger.warning("cannot look for new models: %r", error)

    def swap_models(self) -> None:
        if self._pipeline.engine.serving.swap(self._loader.intent, self._loader.candidates):
            self._to_refresh = self._pipeline.recent_users(self._settings.models.refresh_users)

    def before_checkpoint(self) -> None:
        self.swap_models()
        self._being_refreshed = self._to_refresh[:_REFRESHED_PER_TICK]
        self._pipeline.refresh(self._being_refreshed)

    def after_checkpoint(self) -> None:
        del self._to_refresh[: len(self._being_refreshed)]
        self._being_refreshed = []
        self._expire_users()
        self._report()

    def note(self, result: Result) -> None:
        self._outcomes += result.outcome_counts
        if result.slates:
            self._slates += len(result.slates)
            self._sample = result

    def _expire_users(self) -> None:
        if not (max_age := self._settings.store.expire_after):
            return
        store = self._pipeline.store
        if (page := next(self._sweep, None)) is not None:
            self._pipeline.drop(store.expire(page, max_age))
        elif time.monotonic() >= self._next_sweep_s:
            self._sweep, self._next_sweep_s = store.scan(), time.monotonic() + max_age.total_seconds() / 10

    def _report(self) -> None:
        engine = self._pipeline.engine
        for outcome, count in zip(OUTCOMES, self._outcomes.tolist(), strict=True):
            metrics.EVENTS.labels(outcome).inc(count)
        metrics.SLATES.inc(self._slates)
        metrics.CONFLICTS.inc(self._pipeline.conflicts - self._conflicts)
        self._outcomes[:], self._slates, self._conflicts = 0, 0, self._pipeline.conflicts
        metrics.CATALOG_ITEMS.set(len(engine.catalog))
        metrics.MODELS_REFUSED.set(len(self._loader.refused))
        if self._sample:
            rows = self._sample.reranked.last_slate_rows()
            if not math.isnan(distance := intra_list_distance(engine.catalog.topic_shares(rows[None]))[0]):
                metrics.SLATE_DIVERSITY.observe(distance)
            self._sample = None
        for kind, model in zip(KINDS, (engine.serving.intent, engine.serving.candidates), strict=True):
            metrics.MODEL_AGE.labels(kind).set(time.time() - model.manifest.created.timestamp() if model else math.nan)
            version = model.version if model else NO_MODEL[kind]
            if version != self._served.get(kind):
                if kind in self._served:
                    metrics.MODEL.remove(kind, self._served[kind])
                metrics.MODEL.labels(kind, version).set(1)
                self._served[kind] = version
                logger.info("serving %s: %s", kind, version)
