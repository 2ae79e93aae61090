"""Every metric that the worker and the trainer export."""

import warnings

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]
# Importing Feast sets the variable that asks for that mode, but only after this process has chosen its own.
warnings.filterwarnings("ignore", ".*multi-process mode")

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)

# Throughput
EVENTS = Counter("slatewise_events_total", "Events read, by what became of them.", ["outcome"])
SLATES = Counter("slatewise_slates_total", "Slates sent.")
DEAD_LETTERS = Counter("slatewise_dead_letters_total", "Records set aside, by the kind of reason.", ["reason"])

# Delay
LAG = Gauge("slatewise_lag_records", "Records not yet read.", ["topic", "partition"])
LATENCY = Histogram(
    "slatewise_latency_seconds", "From the oldest record of a fetch to the sending of its slates.", buckets=_SECONDS
)
FRESHNESS = Histogram(
    "slatewise_feature_freshness_seconds", "From the oldest record of a checkpoint to its end.", buckets=_SECONDS
)
CHECKPOINT_TIME = Gauge("slatewise_last_checkpoint_timestamp_seconds", "When the last checkpoint ended.")

# Trouble
REWINDS = Counter("slatewise_rewinds_total", "Times that the store or broker failed, and work was discarded.")
CONFLICTS = Counter("slatewise_write_conflicts_total", "Users whom another worker changed first. Key events by user.")
LOST = Counter("slatewise_retention_gap_records_total", "Records that Kafka deleted before they were read.")

# Quality
SLATE_DIVERSITY = Histogram(
    "slatewise_slate_diversity",
    "The mean topic distance between a slate's items, for a sample of slates.",
    buckets=[tenth / 10 for tenth in range(1, 11)],
)
CATALOG_ITEMS = Gauge("slatewise_catalog_items", "Items known, deleted ones too.")

# Models
MODEL = Gauge("slatewise_model_info", "1 for each version being served.", ["kind", "version"])
MODEL_AGE = Gauge("slatewise_model_age_seconds", "Since the served version was trained.", ["kind"])
MODELS_REFUSED = Gauge("slatewise_models_refused", "Versions that this worker would not serve.")

# The trainer
TRAININGS = Counter("slatewise_trainings_total", "By outcome: promoted, rejected or failed.", ["kind", "outcome"])
LOGGED_ROWS = Counter("slatewise_logged_rows_total", "Rows added to the feature log's parts.")
