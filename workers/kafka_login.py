"""One trial connection to a secured broker. The clients retry until time is up, and then give no cause."""

from contextlib import closing, suppress
from typing import Any

from kafka.errors import KafkaConnectionError, KafkaTimeoutError
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from slatewise.workers.kafka_config import KafkaConfig


class _Connections(KafkaConnectionManager):  # type: ignore[misc]
    async def _build_transport(self, *args: Any, **kwargs: Any) -> Any:
        """A broker hangs up as it refuses a login, and kafka-python drops bytes that come with a hang-up."""
        transport = await super()._build_transport(*args, **kwargs)
        receive = transport._sock_recv

        def receive_last_words() -> tuple[bytes, Exception | None]:
            data, error = receive()
            return data, None if data else error

        transport._sock_recv = receive_last_words
        return transport


def check_login(config: KafkaConfig) -> None:
    """Raises kafka-python's error for the cause, unless one of the bootstrap servers lets us in."""
    options = config.kafka_python_options()
    with closing(NetworkSelector()) as network, closing(_Connections(network, **options)) as connections:

        async def connect(node_id: str) -> None:
            await connections.get_connection(node_id, config.timeout_s * 1000, refresh_metadata_on_err=False)

        *others, last = connections.cluster.bootstrap_brokers()
        for broker in others:
            with suppress(KafkaConnectionError, KafkaTimeoutError):
                connections.run(connect, broker.node_id)
                return
        connections.run(connect, last.node_id)
