"""A service's life: signals, waiting at start-up for what it needs, and its exit."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.workers.health import Health
from slatewise.workers.settings import Settings

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
RETRY_S = 2.0


@contextmanager
def ending_process() -> Iterator[None]:
    """End the process when the body does. The clients' threads could otherwise keep it alive, doing nothing."""
    status = 1
    try:
        yield
        status = 0
    except SlatewiseError as error:
        logger.critical("%s", error)
    except Exception:
        logger.exception("crashed")
    finally:
        sys.stdout.flush()
        logging.shutdown()
        os._exit(status)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    return stop


def run_worker(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT, with all work checkpointed."""
    from slatewise.workers import fetch_guard
    from slatewise.workers.assembly import make_engine, make_model_loader, make_store, warm_up
    from slatewise.workers.checkpoint import Pipeline
    from slatewise.workers.stream import StreamWorker
    from slatewise.workers.topics import all_topic_names, ensure_topics
    from slatewise.workers.upkeep import Upkeep

    stop, health = stop_on_signals(), Health(settings.worker.stall_timeout.total_seconds())
    health.serve(settings.http)
    fetch_guard.install()
    engine = make_engine(settings)

    async def work(pipeline: Pipeline) -> None:
        await StreamWorker(settings, pipeline, Upkeep(settings, pipeline, loader), health).run(stop)

    while not stop.is_set():
        try:
            ensure_topics(settings, all_topic_names(settings))
            loader = make_model_loader(settings)
            engine.serving.swap(loader.intent, loader.candidates)
            pipeline = Pipeline(engine, make_store(settings), settings.store.cache_users)
            warm_up(engine)
            asyncio.new_event_loop().run_until_complete(work(pipeline))
        except RewindError as error:
            health.beat()
            logger.warning("cannot start yet: %s", error)
            stop.wait(RETRY_S)
