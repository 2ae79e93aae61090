"""Every part's settings, composed. docs/settings.md is generated from them."""

from datetime import timedelta
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from slatewise.features.config import Config, Duration
from slatewise.features.feature_log import FeatureLogConfig
from slatewise.features.intents import IntentsConfig
from slatewise.features.sources import SourceConfig
from slatewise.features.state import StateConfig
from slatewise.features.store import FeastConfig, StoreConfig
from slatewise.models.files import ModelsConfig
from slatewise.models.slate_config import ExperimentConfig, SlatesConfig
from slatewise.workers.kafka_config import KafkaConfig
from slatewise.workers.training import TrainingConfig


class WorkerConfig(Config):
    checkpoint_interval: Duration = Field(timedelta(seconds=0.5), gt=timedelta(0))
    """How often changed users are written, which is how stale Feast's features can be."""
    stall_timeout: Duration = Field(timedelta(minutes=2), gt=timedelta(0))
    """A worker that is stuck for this long exits. Waiting out an outage is not being stuck."""


class HttpConfig(Config):
    host: str = "127.0.0.1"
    """The address to serve health and metrics on."""
    port: int | None = Field(None, ge=0, le=65_535)
    """Unset: they are not served."""


class LoggingConfig(Config):
    level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """Of Slatewise's own messages. Libraries log warnings and worse."""
    format: Literal["text", "json"] = "text"
    """`json` writes one object a line."""


class Settings(Config):
    data_dir: Path = Path("slatewise-data")
    """Holds the Feast repo, and by default the models and the feature log."""
    s3_endpoint: str | None = None
    """For `s3://` URLs on a server other than Amazon's. Credentials come from the usual AWS variables."""
    kafka: KafkaConfig = KafkaConfig()
    sources: tuple[SourceConfig, ...] = ()
    store: StoreConfig = StoreConfig()
    feast: FeastConfig = FeastConfig()
    state: StateConfig = StateConfig()
    intents: IntentsConfig = IntentsConfig()
    slates: SlatesConfig = SlatesConfig()
    experiment: ExperimentConfig = ExperimentConfig()
    feature_log: FeatureLogConfig = FeatureLogConfig()
    training: TrainingConfig = TrainingConfig()
    models: ModelsConfig = ModelsConfig()
    worker: WorkerConfig = WorkerConfig()
    http: HttpConfig = HttpConfig()
    logging: LoggingConfig = LoggingConfig()

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        for slates in (self.slates, *self.experiment.variants.values()):
            if unknown := slates.weights.keys() - set(self.intents.families):
                raise ValueError(f"weights: no family is called {min(unknown)!r}; there are {self.intents.families}")
        if self.training.enabled and not self.feature_log.enabled:
            raise ValueError("training needs the feature log: set training.enabled to false too")
        if both := set(self.item_topics) & set(self.event_topics):
            raise ValueError(f"the topic {min(both)!r} cannot hold both items and events")
        return self

    @property
    def item_topics(self) -> list[str]:
        mapped = [source.topic for source in self.sources if source.type == "item"]
        return list(dict.fromkeys([self.kafka.topics.items, *mapped]))

    @property
    def event_topics(self) -> list[str]:
        mapped = [source.topic for source in self.sources if source.type != "item"]
        return list(dict.fromkeys([self.kafka.topics.events, *mapped]))
