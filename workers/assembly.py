"""The parts that settings describe, built the same way for every command."""

import gc
import math

import orjson

from slatewise.features.feast_definitions import LogLocation
from slatewise.features.feast_repo import open_store, own_naming
from slatewise.features.feature_log import FeatureLog
from slatewise.features.folder import Folder
from slatewise.features.memory_store import MemoryStore
from slatewise.features.store import UserStore
from slatewise.models.files import ModelFiles
from slatewise.models.loading import ModelLoader
from slatewise.models.slate_config import Experiment
from slatewise.workers.batches import Batch, Chunk, split_records
from slatewise.workers.engine import Engine
from slatewise.workers.settings import Settings


def make_engine(settings: Settings, *, backfill: bool = False) -> Engine:
    experiment = Experiment(settings.experiment, settings.slates)
    return Engine(settings.state, settings.intents, experiment, logs=settings.feature_log.enabled, backfill=backfill)


def _log_folder(settings: Settings) -> Folder:
    return Folder(settings.feature_log.url or str(settings.data_dir / "feature-log"), settings.s3_endpoint)


def make_store(settings: Settings) -> UserStore:
    retention_days = math.ceil(settings.feature_log.retention.total_seconds() / 86_400)
    log = LogLocation(_log_folder(settings).url, retention_days, settings.s3_endpoint)
    return open_store(settings.data_dir, settings.store, settings.feast, log)


def make_memory_store(settings: Settings) -> MemoryStore:
    return MemoryStore(own_naming(settings.feast))


def make_feature_log(settings: Settings, store: UserStore) -> FeatureLog:
    return FeatureLog(_log_folder(settings), settings.feature_log, store.naming)


def make_model_files(settings: Settings) -> ModelFiles:
    return ModelFiles(
        Folder(settings.models.url or str(settings.data_dir / "models"), settings.s3_endpoint), settings.models
    )


def make_model_loader(settings: Settings) -> ModelLoader:
    """With the models that should be served now. A pin in the settings that cannot be served is an error."""
    loader = ModelLoader(make_model_files(settings), settings.intents.families)
    loader.update_all(strict=True)
    return loader


def warm_up(engine: Engine) -> None:
    """Load the compiled code before the first event. The collector is spared all that start-up left.

    Only for a process of our own: frozen objects are never collected.
    """
    request = orjson.dumps({"type": "request", "user_id": "warm-up", "timestamp": 0})
    for batch in split_records([Chunk("", [request], [0])], 0, engine.catalog, []):
        assert isinstance(batch, Batch)
        engine.run(batch, [b""])
    gc.freeze()
    # A batch makes thousands of objects and no cycles, so by default the collector would walk them again and again.
    gc.set_threshold(100_000, 20, 20)
