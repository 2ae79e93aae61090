"""Both Kafka clients against TLS and SASL, and the making of topics."""

import asyncio
import logging
import traceback
from contextlib import ExitStack, closing

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaConnectionError
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.settings import make_settings
from slatewise.simulator import write_recording
from slatewise.workers.reading import read_partitions
from slatewise.workers.tailing import tail
from slatewise.workers.topics import MAX_DEAD_LETTER_BYTES, all_topic_names, ensure_topics, make_consumer, partitions_of
from tests.helpers import catalog, watch
from tests.secure_servers import (
    KEY_PASSWORD,
    PASSWORD,
    TELLTALE,
    TOKEN,
    USER,
    Certificates,
    SecureFront,
    TokenEndpoint,
    files_with_a_secret,
)
from tests.servers import RedisServer, free_port

LOGIN = {"sasl.username": USER, "sasl.password": PASSWORD}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def endpoint():
    with closing(TokenEndpoint()) as endpoint:
        yield endpoint


@pytest.fixture
def secure(mock_cluster, certificates):
    """Secures the mock cluster, and gives the `kafka` settings that reach it, less the credentials."""
    with ExitStack() as fronts:

        def secure(protocol, mechanism=None, mutual=False):
            tls = certificates.server_context(mutual) if protocol.endswith("SSL") else None
            front = fronts.enter_context(closing(SecureFront(mock_cluster, tls, mechanism)))
            kafka = {"bootstrap_servers": front.address, "security_protocol": protocol}
            return kafka | {"tls.ca_file": tls and certificates.ca, "sasl.mechanism": mechanism}

        mock_cluster.create_topic("probe", 1)
        yield secure


def dotted(kafka):
    return {f"kafka.{key}": value for key, value in kafka.items() if value is not None}


async def send_with_aiokafka(config):
    async with AIOKafkaProducer(**config.aiokafka_options()) as producer:
        await producer.send_and_wait("probe", b"hello")


def assert_both_clients_connect(kafka):
    settings = make_settings(dotted(kafka))
    partitions = partitions_of([ensure_topics(settings, ["probe"])["probe"]])
    asyncio.run(send_with_aiokafka(settings.kafka))
    with closing(make_consumer(settings.kafka)) as consumer:
        read = read_partitions(consumer, dict.fromkeys(partitions, 0), consumer.end_offsets(partitions))
        assert [record.value for _, records in read for record in records] == [b"hello"]


@pytest.fixture
def refusal(caplog):
    """The error that settings lead to, which, like the log, must hold no secret."""

    def refusal(kafka):
        with caplog.at_level(logging.INFO), pytest.raises(SlatewiseError) as caught:
            ensure_topics(make_settings(dotted(kafka)), ["probe"])
        assert TELLTALE not in "".join(traceback.format_exception(caught.value)) + caplog.text
        return caught

    return refusal


def test_tls(secure):
    assert_both_clients_connect(secure("SSL"))


def test_mutual_tls_with_a_locked_key(secure, certificates, refusal):
    kafka = secure("SSL", mutual=True)
    refusal(kafka).match("kafka.tls")
    kafka |= {"tls.cert_file": certificates.client, "tls.key_file": certificates.locked_client_key}
    refusal(kafka).match("key_password")
    refusal(kafka | {"tls.key_password": f"not {KEY_PASSWORD}"}).match("key_password")
    assert_both_clients_connect(kafka | {"tls.key_password": KEY_PASSWORD})


def test_an_untrusted_certificate_is_named(secure, certificates, refusal):
    kafka = secure("SSL")
    for authority in (certificates.stranger, None):
        assert refusal(kafka | {"tls.ca_file": authority}).match("certificate is not trusted")
    by_another_name = kafka["bootstrap_servers"].replace("127.0.0.1", "localhost")
    assert refusal(kafka | {"bootstrap_servers": by_another_name}).match("Hostname mismatch")
    assert refusal(kafka | {"tls.ca_file": certificates.ca.with_name("gone.pem")}).match("ca_file .*gone.pem")


@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [
        ("SASL_SSL", "PLAIN"),
        ("SASL_SSL", "SCRAM-SHA-256"),
        ("SASL_SSL", "SCRAM-SHA-512"),
        ("SASL_PLAINTEXT", "SCRAM-SHA-512"),
    ],
)
def test_a_password(secure, refusal, protocol, mechanism):
    kafka = secure(protocol, mechanism) | LOGIN
    wrong = refusal(kafka | {"sasl.password": f"not {PASSWORD}"})
    assert wrong.match("refused the login.*wrong credentials")
    assert wrong.type is SlatewiseError
    assert_both_clients_connect(kafka)


def test_a_mechanism_that_the_broker_lacks_is_named(secure, refusal):
    kafka = secure("SASL_SSL", "SCRAM-SHA-256") | LOGIN
    assert refusal(kafka | {"sasl.mechanism": "PLAIN"}).match("UnsupportedSaslMechanism")


def test_one_bootstrap_server_that_answers_is_enough(secure, refusal):
    kafka, away = secure("SSL"), f"127.0.0.1:{free_port()}"
    assert refusal(kafka | {"bootstrap_servers": away}).type is RewindError
    settings = make_settings(dotted(kafka | {"bootstrap_servers": [away, kafka["bootstrap_servers"]]}))
    assert ensure_topics(settings, ["probe"])["probe"].partitions == 1


def test_a_token_file_is_read_for_each_login(secure, refusal, tmp_path):
    file = tmp_path / "token"
    kafka = secure("SASL_SSL", "OAUTHBEARER") | {"sasl.token_file": file}
    assert refusal(kafka).match("cannot read kafka.sasl.token_file")
    file.write_text(f"expired.{TOKEN}")
    assert refusal(kafka).match("refused the login")
    file.write_text(f"{TOKEN}\n")
    assert_both_clients_connect(kafka)


def test_a_token_url_is_asked_once_for_many_logins(secure, endpoint):
    kafka = secure("SASL_SSL", "OAUTHBEARER") | LOGIN
    assert_both_clients_connect(kafka | {"sasl.token_url": endpoint.url, "sasl.scope": "kafka"})
    assert endpoint.forms == [{"grant_type": ["client_credentials"], "scope": ["kafka"]}]


def test_a_token_url_that_fails_is_waited_for_and_one_that_refuses_is_not(secure, endpoint, refusal):
    kafka = secure("SASL_SSL", "OAUTHBEARER") | LOGIN | {"sasl.token_url": endpoint.url}
    wrong = refusal(kafka | {"sasl.password": f"not {PASSWORD}"})
    assert wrong.match("token_url answered with status 401")
    assert wrong.type is SlatewiseError
    assert refusal(kafka | {"sasl.token_url": f"http://127.0.0.1:{free_port()}/{TELLTALE}"}).type is RewindError

    endpoint.life_s = 0
    assert_both_clients_connect(kafka)
    endpoint.failure = 503
    with pytest.raises(KafkaConnectionError):
        asyncio.run(send_with_aiokafka(make_settings(dotted(kafka)).kafka))
    assert refusal(kafka).type is RewindError


@pytest.mark.parametrize(
    ("kafka", "advice"),
    [
        (LOGIN, "must be SASL_SSL"),
        ({"tls.ca_file": "ca.pem"}, "must be SSL"),
        ({"security_protocol": "SSL", "tls.key_password": KEY_PASSWORD}, "need tls.cert_file"),
        ({"security_protocol": "SASL_SSL", "sasl.password": PASSWORD}, "needs sasl.username"),
        ({"security_protocol": "SASL_SSL", "sasl.token_file": "token"}, "must be OAUTHBEARER"),
        ({"security_protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"}, "needs sasl.token_url"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(kafka, advice):
    with pytest.raises(SlatewiseError, match=advice) as caught:
        make_settings(dotted(kafka))
    assert TELLTALE not in str(caught.value)


@pytest.mark.broker
def test_a_worker_on_sasl_ssl_uses_existing_topics_and_names_a_missing_one(on_mock, mock_cluster, secure, request):
    redis = RedisServer(on_mock.folder / "redis", "--requirepass", PASSWORD)
    request.addfinalizer(redis.kill)
    on_mock.settings |= dotted(secure("SASL_SSL", "SCRAM-SHA-512") | LOGIN | {"create_topics": False})
    on_mock.settings |= {"store.url": redis.url, "store.password": PASSWORD, "logging.level": "DEBUG"}
    for topic in ("items", "events", "dead_letters", "feature_log"):
        mock_cluster.create_topic(on_mock.topics[topic], 2)
    refused = on_mock.run("worker", status=1).stderr
    assert f"do not exist: {on_mock.topics['slates']} (kafka.create_topics is false" in refused

    mock_cluster.create_topic(on_mock.topics["slates"], 2)
    worker = on_mock.start()
    watches = [watch(f"u{n}", f"i{n}", n) for n in range(5)]
    published = on_mock.run("publish", write_recording(on_mock.folder / "events.jsonl", catalog() + watches))
    worker.wait_until(lambda: worker.metric("slatewise_slates_total") == 5)
    worker.stop()

    assert (
        len(list(tail(make_settings(on_mock.settings), dead_letters=False, user=None, from_start=True, follow=False)))
        == 5
    )
    assert " WARNING " not in worker.log
    assert TELLTALE not in refused + published.stdout + published.stderr
    assert files_with_a_secret(on_mock.folder) == []


@pytest.mark.broker
def test_topics_are_created_as_they_should_be_and_lag_is_shown(on_full_broker):
    deployment, names = on_full_broker, on_full_broker.topics
    settings = make_settings(deployment.settings)
    made = ensure_topics(settings, all_topic_names(settings))
    partitions = {"items": 1, "events": 4, "slates": 4, "dead_letters": 1, "feature_log": 1}
    assert {topic: made[name].partitions for topic, name in names.items()} == partitions

    admin = AdminClient({"bootstrap.servers": deployment.address, "log_level": 0})

    def config(topic, key):
        (answer,) = admin.describe_configs([ConfigResource("topic", names[topic])]).values()
        return answer.result(30)[key].value

    assert config("items", "cleanup.policy") == "compact"
    assert config("events", "cleanup.policy") == "delete"
    assert config("dead_letters", "max.message.bytes") == str(MAX_DEAD_LETTER_BYTES)

    deployment.send([watch("u", "i", n) for n in range(7)])
    partition = deployment.read("events")[0].partition()
    with closing(deployment._consumer()) as member:
        member.commit(offsets=[TopicPartition(names["events"], partition, 2)], asynchronous=False)
    (row,) = (line for line in deployment.run("topics").stdout.splitlines() if names["events"] in line)
    assert [cell for cell in row.split() if cell.isdigit()] == ["4", "7", "5"]


@pytest.mark.broker
def test_a_topic_that_the_broker_will_not_create_is_named_with_its_reason(on_full_broker):
    settings = make_settings(on_full_broker.settings | {"kafka.replication": 99})
    with pytest.raises(SlatewiseError, match=f"{on_full_broker.topics['events']}.*InvalidReplicationFactor"):
        ensure_topics(settings, [on_full_broker.topics["events"]])
