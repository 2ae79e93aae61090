"""The trainer: moves the feature log from its topic into Parquet parts, and trains when a model is due.

Each turn holds the log's lease, and reads its progress from storage, so a second trainer only takes turns.
"""

import logging
import threading
import time
from contextlib import closing

import pyarrow as pa

from slatewise.features.catalog import Catalog
from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.feature_log import concat_tables
from slatewise.features.log_rows import from_packet
from slatewise.models.loading import ModelLoader
from slatewise.workers import metrics
from slatewise.workers.assembly import make_feature_log, make_model_files, make_store
from slatewise.workers.health import Health
from slatewise.workers.kafka_catalog import new_items
from slatewise.workers.reading import read_partitions
from slatewise.workers.service import RETRY_S, stop_on_signals
from slatewise.workers.settings import Settings
from slatewise.workers.topics import ensure_topics, kafka_errors_explained, make_consumer, sources_of
from slatewise.workers.training import Trained, Training

logger = logging.getLogger(__name__)

_ROWS_PER_PART = 250_000
#: One training on a full window ends well within this.
_STALL_TIMEOUT_S = 4 * 3600


class Trainer:
    def __init__(self, settings: Settings, health: Health, stop: threading.Event) -> None:
        self._settings, self._health, self._stop = settings, health, stop
        with closing(make_store(settings)) as store:
            self._log = make_feature_log(settings, store)
        self._catalog = Catalog(settings.intents)
        self._item_offsets: dict[str, int] = {}
        loader = ModelLoader(make_model_files(settings), settings.intents.families)
        self._training = Training(settings.training, self._log, loader, self._catalog, in_replay=False)

    def take_turn(self, at_once: bool = False) -> list[Trained]:
        with self._log.folder.lease(self._stop):
            self._drain_topic()
            self._log.tidy()
            self._training.reload()
            now_ms, watches, trained = round(time.time() * 1000), self._log.ledger().watches, []
            for kind in self._training.due(now_ms, watches, at_once=at_once):
                if self._stop.is_set():
                    break
                for items in new_items(self._settings, self._catalog, self._item_offsets):
                    self._catalog.add(items)
                with metrics.TRAININGS.labels(kind, "failed").count_exceptions():
                    trained.append(self._training.train(kind, now_ms, watches))
                metrics.TRAININGS.labels(kind, "promoted" if trained[-1].version else "rejected").inc()
                self._health.beat()
            return trained

    def _drain_topic(self) -> None:
        kafka, done = self._settings.kafka, self._log.ledger().offsets
        topic = kafka.topics.feature_log
        sources = sources_of(ensure_topics(self._settings, [topic]))
        tables: list[pa.Table] = []
        with kafka_errors_explained(kafka), closing(make_consumer(kafka)) as consumer:
            earliest, ends = consumer.beginning_offsets(list(sources)), consumer.end_offsets(list(sources))
            starts = {
                p: done[s] if earliest[p] <= done.get(s, -1) <= ends[p] else earliest[p] for p, s in sources.items()
            }
            for partition, records in read_partitions(consumer, starts, ends):
                for record in records:
                    try:
                        tables.append(from_packet(record.value or b""))
                    except (pa.ArrowException, OSError) as error:
                        logger.error(
                            "passed over offset %d of %s, which is no feature log: %s", record.offset, topic, error
                        )
                    done[sources[partition]] = record.offset + 1
                if sum(map(len, tables)) >= _ROWS_PER_PART:
                    self._write_part(tables, done)
                if self._stop.is_set():
                    break
        self._write_part(tables, done)

    def _write_part(self, tables: list[pa.Table], offsets: dict[str, int]) -> None:
        if tables:
            metrics.LOGGED_ROWS.inc(self._log.append(concat_tables(tables), offsets))
            tables.clear()
        self._health.beat()


def run_trainer(settings: Settings, once: bool = False) -> list[Trained]:
    """With `once`, take one turn that waits for no interval. Otherwise go on until SIGTERM or SIGINT."""
    if not settings.feature_log.enabled:
        raise SlatewiseError("the trainer has nothing to do while feature_log.enabled is false")
    stop, health = (
        stop_on_signals(),
        Health(_STALL_TIMEOUT_S + 2 * settings.feature_log.flush_interval.total_seconds()),
    )
    if once:
        return Trainer(settings, health, stop).take_turn(at_once=True)
    health.serve(settings.http)
    health.start_watchdog()
    # A short training interval would otherwise wait for the next flush.
    pause_s = max(min(settings.feature_log.flush_interval, settings.training.interval).total_seconds(), 0.2)
    trainer = None
    while not stop.is_set():
        try:
            trainer = trainer or Trainer(settings, health, stop)
            trainer.take_turn()
            health.not_ready = None
        except InterruptedError:
            break
        except (RewindError, OSError) as error:
            health.not_ready = "waiting for the broker or the storage"
            logger.warning("%s; trying again", error)
        health.beat()
        stop.wait(RETRY_S if health.not_ready else pause_s)
    return []
