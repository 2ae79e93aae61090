"""One set of Kafka settings, for both clients: aiokafka in the worker, and kafka-python in the tools."""

import asyncio
import ssl
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from slatewise.features.config import Config
from slatewise.features.errors import SlatewiseError
from slatewise.workers.oauth_tokens import read_token, request_token

_Topic = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,249}$")]


def _join(value: object) -> object:
    return ",".join(value) if isinstance(value, list) and all(isinstance(part, str) for part in value) else value


class TopicsConfig(Config):
    items: _Topic = "slatewise.items"
    """Items, keyed by their id, and compacted."""
    events: _Topic = "slatewise.events"
    """Watches, requests and forgets, best keyed by user."""
    slates: _Topic = "slatewise.slates"
    """Slates, keyed by user."""
    watch_slates: _Topic | None = None
    """A topic apart for the slates that watches trigger."""
    dead_letters: _Topic = "slatewise.dead-letters"
    """Records that could not be used."""
    feature_log: _Topic = "slatewise.feature-log"
    """Logged features on their way to the trainer."""


class SaslConfig(Config):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    """How to log in, when the security protocol is one of the SASL ones."""
    username: str | None = None
    """For OAUTHBEARER with `token_url`, the client's id."""
    password: SecretStr | None = None
    """For OAUTHBEARER with `token_url`, the client's secret."""
    token_url: str | None = None
    """An OAuth endpoint that grants tokens for client credentials."""
    scope: str | None = None
    """The scope to ask that endpoint for."""
    token_file: Path | None = None
    """A file with a token that something else keeps fresh."""

    def token(self) -> str:
        if self.token_file:
            return read_token(self.token_file)
        assert self.token_url
        return request_token(self.token_url, self.username, self.password, self.scope)


class TlsConfig(Config):
    ca_file: Path | None = None
    """The authority to trust instead of the system's."""
    cert_file: Path | None = None
    """A client certificate, for mutual TLS."""
    key_file: Path | None = None
    """That certificate's key, unless it is in the same file."""
    key_password: SecretStr | None = None
    """The key's password."""

    def context(self) -> ssl.SSLContext:
        loading = f"kafka.tls.ca_file {self.ca_file}"
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            loading = f"kafka.tls.cert_file {self.cert_file} with its key_file and key_password"
            if self.cert_file:
                password = self.key_password.get_secret_value() if self.key_password else ""
                context.load_cert_chain(self.cert_file, self.key_file, password)
        except OSError as error:
            raise SlatewiseError(f"cannot load {loading}: {error}") from error
        return context


class KafkaConfig(Config):
    bootstrap_servers: Annotated[str, BeforeValidator(_join)] = Field("127.0.0.1:9092", min_length=1)
    """`host:port`, or several with commas."""
    group: str = Field("slatewise", min_length=1)
    """The workers' consumer group."""
    topics: TopicsConfig = TopicsConfig()
    create_topics: bool = True
    """Create those of our topics that are missing."""
    partitions: int = Field(12, ge=1)
    """For a new events or slates topic. It bounds the number of workers."""
    replication: int | None = Field(None, ge=1)
    """For new topics. Unset: 3, or the number of brokers if that is less."""
    start_from: Literal["earliest", "latest"] | datetime = "earliest"
    """Where to begin on a partition for which the group has no offset: `earliest`, `latest` or a time."""
    session_timeout_s: float = Field(30, ge=1, le=300)
    """A worker that is silent for this long loses its partitions."""
    timeout_s: float = Field(15, gt=0)
    """A broker that does not answer within this time is taken to be away."""
    fetch_wait_ms: int = Field(100, ge=1)
    """The longest that a broker holds a fetch for which it has nothing."""
    assignment_delay_s: float = Field(0.5, ge=0)
    """How long a group's leader waits for the others to ask for partitions. librdkafka's mock needs it."""
    trace_headers: tuple[str, ...] = ("traceparent", "tracestate", "baggage", "b3", "x-request-id")
    """The headers that pass from an event to its slate."""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    """As in Kafka's own clients."""
    tls: TlsConfig = TlsConfig()
    sasl: SaslConfig = SaslConfig()

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        """Settings that would be ignored could leave a user believing that they are protected."""
        sasl, uses_sasl = self.sasl, self.security_protocol.startswith("SASL")
        if self.tls != TlsConfig() and not self.security_protocol.endswith("SSL"):
            raise ValueError("tls is set, so security_protocol must be SSL or SASL_SSL")
        if (self.tls.key_file or self.tls.key_password) and not self.tls.cert_file:
            raise ValueError("tls.key_file and tls.key_password need tls.cert_file")
        if sasl != SaslConfig() and not uses_sasl:
            raise ValueError("sasl is set, so security_protocol must be SASL_SSL or SASL_PLAINTEXT")
        if uses_sasl and sasl.mechanism == "OAUTHBEARER" and not (sasl.token_url or sasl.token_file):
            raise ValueError("OAUTHBEARER needs sasl.token_url or sasl.token_file")
        if sasl.mechanism != "OAUTHBEARER" and (sasl.token_url or sasl.token_file):
            raise ValueError("a token is set, so sasl.mechanism must be OAUTHBEARER")
        if uses_sasl and sasl.mechanism != "OAUTHBEARER" and not (sasl.username and sasl.password):
            raise ValueError(f"{sasl.mechanism} needs sasl.username and sasl.password")
        return self

    def aiokafka_options(self) -> dict[str, Any]:
        from aiokafka.abc import AbstractTokenProvider

        sasl = self.sasl

        class Tokens(AbstractTokenProvider):  # type: ignore[misc]
            async def token(self) -> str:
                try:
                    return await asyncio.to_thread(sasl.token)
                except SlatewiseError as error:  # any other kind would end aiokafka's own tasks for good
                    raise ConnectionError(str(error)) from None

        return self._options(Tokens())

    def kafka_python_options(self) -> dict[str, Any]:
        from kafka.net.sasl.oauth import AbstractTokenProvider

        sasl = self.sasl

        class Tokens(AbstractTokenProvider):  # type: ignore[misc]
            def token(self) -> str:
                return sasl.token()

        # Every broker from 2.3 to 4 speaks this version, while some fail to negotiate a later one.
        return self._options(Tokens()) | {"api_version": (2, 3), "bootstrap_timeout_ms": round(self.timeout_s * 1000)}

    def _options(self, tokens: object) -> dict[str, Any]:
        options: dict[str, Any] = {
            "bootstrap_servers": [server.strip() for server in self.bootstrap_servers.split(",")],
            "client_id": "slatewise",
            "request_timeout_ms": round(self.timeout_s * 1000),
            "security_protocol": self.security_protocol,
        }
        if self.security_protocol.endswith("SSL"):
            options["ssl_context"] = self.tls.context()
        if self.security_protocol.startswith("SASL"):
            options |= {
                "sasl_mechanism": self.sasl.mechanism,
                "sasl_plain_username": self.sasl.username,
                "sasl_plain_password": self.sasl.password and self.sasl.password.get_secret_value(),
                "sasl_oauth_token_provider": tokens,
            }
        return options
