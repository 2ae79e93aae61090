"""Create, check and describe topics, with kafka-python."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka import errors as kafka_errors
from kafka.protocol.metadata import ApiVersionsRequest, MetadataRequest

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.messages import MAX_MESSAGE_BYTES
from slatewise.workers.kafka_config import KafkaConfig
from slatewise.workers.kafka_login import check_login
from slatewise.workers.settings import Settings

logger = logging.getLogger(__name__)

#: A dead letter is a refused record with headers added, and a record may be refused for its size.
MAX_DEAD_LETTER_BYTES = 8 * MAX_MESSAGE_BYTES
_METADATA_WITH_TOPIC_IDS = 10
_LOGIN_REFUSALS = (kafka_errors.SaslAuthenticationFailedError, kafka_errors.UnsupportedSaslMechanismError)


class Topic(NamedTuple):
    name: str
    partitions: int
    id: str  # "" where the broker has none

    def source(self, partition: int) -> str:
        """A recreated topic has another id, so that its offsets are not taken for redelivery."""
        return f"{self.name}:{partition}:{self.id}"


@contextmanager
def kafka_errors_explained(config: KafkaConfig) -> Iterator[None]:
    """Raises RewindError where trying again may help."""
    try:
        yield
    except _LOGIN_REFUSALS as error:
        raise SlatewiseError(f"Kafka refused the login (check kafka.sasl): {error}") from None
    except kafka_errors.AuthorizationError as error:
        raise SlatewiseError(f"Kafka's access rules do not allow this: {error}") from None
    except kafka_errors.KafkaError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):  # kafka-python keeps only the cause's text
            raise SlatewiseError(f"Kafka's certificate is not trusted (check kafka.tls.ca_file): {error}") from None
        hint = "check kafka.bootstrap_servers, kafka.security_protocol and kafka.tls"
        raise RewindError(f"Kafka at {config.bootstrap_servers} failed ({hint}): {error}") from None


def make_producer(config: KafkaConfig) -> KafkaProducer:
    return KafkaProducer(
        **config.kafka_python_options(),
        max_block_ms=round(config.timeout_s * 1000),
        max_request_size=MAX_DEAD_LETTER_BYTES,
        batch_size=1 << 18,
        linger_ms=5,
        metrics_enabled=False,
    )


def make_consumer(config: KafkaConfig, group: str | None = None) -> KafkaConsumer:
    """It joins no group and commits nothing. `group` only lets it read that group's offsets."""
    return KafkaConsumer(
        **config.kafka_python_options(),
        group_id=group,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        allow_auto_create_topics=False,
        fetch_max_wait_ms=config.fetch_wait_ms,
        max_poll_records=10_000,
        metrics_enabled=False,
    )


def partitions_of(topics: Sequence[Topic]) -> list[TopicPartition]:
    return [TopicPartition(topic.name, partition) for topic in topics for partition in range(topic.partitions)]


def sources_of(topics: Mapping[str, Topic]) -> dict[TopicPartition, str]:
    return {p: topics[p.topic].source(p.partition) for p in partitions_of(list(topics.values()))}


def own_topics(settings: Settings) -> dict[str, tuple[int, dict[str, str]]]:
    """Name to its partitions and configuration."""
    names, partitions = settings.kafka.topics, settings.kafka.partitions
    topics: dict[str, tuple[int, dict[str, str]]] = {
        names.items: (1, {"cleanup.policy": "compact"}),
        names.events: (partitions, {}),
        names.slates: (partitions, {}),
        names.watch_slates or names.slates: (partitions, {}),
        names.dead_letters: (1, {"max.message.bytes": str(MAX_DEAD_LETTER_BYTES)}),
    }
    return topics | ({names.feature_log: (1, {})} if settings.feature_log.enabled else {})


def all_topic_names(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*own_topics(settings), *settings.item_topics, *settings.event_topics]))


def ensure_topics(settings: Settings, names: Sequence[str]) -> dict[str, Topic]:
    """Describe these topics, after creating those of our own that are missing, if the settings allow it."""
    config, own = settings.kafka, own_topics(settings)
    if config.security_protocol != "PLAINTEXT":
        with kafka_errors_explained(config):
            check_login(config)
    with kafka_errors_explained(config), closing(KafkaAdminClient(**config.kafka_python_options())) as admin:
        topics = _describe(admin, names)
        reason = "kafka.create_topics is false, or a [[sources]] entry names it"
        if config.create_topics and (
            creatable := {name: own[name] for name in names if name not in topics and name in own}
        ):
            reason = _create(admin, config, creatable)
            topics = _describe(admin, names)
    if missing := [name for name in names if name not in topics]:
        raise SlatewiseError(f"these topics do not exist: {', '.join(missing)} ({reason})")
    return topics


def _describe(admin: KafkaAdminClient, names: Sequence[str]) -> dict[str, Topic]:
    """The client keeps to an old protocol, so topic ids are asked for by hand where the broker has them."""
    manager = admin._manager
    offered = manager.run(manager.send, ApiVersionsRequest(version=0)).api_keys
    newest = next(api.max_version for api in offered if api.api_key == MetadataRequest.API_KEY)
    request = MetadataRequest(
        version=_METADATA_WITH_TOPIC_IDS if newest >= _METADATA_WITH_TOPIC_IDS else None,
        topics=[MetadataRequest.MetadataRequestTopic(name=name) for name in names],
        allow_auto_topic_creation=False,
    )
    topics = {}
    for topic in manager.run(manager.send, request).to_dict()["topics"]:
        error: Any = kafka_errors.for_code(topic["error_code"])
        if error is kafka_errors.NoError:
            topics[topic["name"]] = Topic(topic["name"], len(topic["partitions"]), str(topic.get("topic_id") or ""))
        elif error is not kafka_errors.UnknownTopicOrPartitionError:
            raise error(topic["name"])
    return topics


def _create(admin: KafkaAdminClient, config: KafkaConfig, topics: dict[str, tuple[int, dict[str, str]]]) -> str:
    """Returns the reason to give if a topic is still missing afterwards."""
    try:
        replication = config.replication or min(len(admin.describe_cluster()["brokers"]), 3)
        wanted = {
            name: {"num_partitions": partitions, "replication_factor": replication, "configs": options}
            for name, (partitions, options) in topics.items()
        }
        # Errors come back by topic: another worker may have created some of them just now.
        results = admin.create_topics(wanted, raise_errors=False)["topics"]
        errors = {kafka_errors.for_code(topic["error_code"]) for topic in results}
        if not (errors := errors - {kafka_errors.NoError, kafka_errors.TopicAlreadyExistsError}):
            admin.wait_for_topics(list(topics))
            logger.info("created %s", ", ".join(topics))
        return f"the broker would not create them: {', '.join(sorted(error.__name__ for error in errors))}"
    except (kafka_errors.IncompatibleBrokerVersion, kafka_errors.UnknownBrokerIdError):
        # A broker with no admin API may still create a topic when a producer asks about it.
        with closing(make_producer(config)) as producer, suppress(kafka_errors.KafkaTimeoutError):
            for name in topics:
                producer.partitions_for(name)
        return "the broker cannot create topics"


def lags(settings: Settings, topics: Sequence[Topic]) -> dict[TopicPartition, tuple[int, int | None]]:
    """Each partition's records, and how many of them the workers have not yet committed, if they read it."""
    config = settings.kafka
    with kafka_errors_explained(config), closing(make_consumer(config, config.group)) as consumer:
        partitions = partitions_of(topics)
        starts, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        return {
            p: (
                ends[p] - starts[p],
                max(ends[p] - max(consumer.committed(p) or 0, starts[p]), 0)
                if p.topic in settings.event_topics
                else None,
            )
            for p in partitions
        }
