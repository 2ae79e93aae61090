"""Avro records in Schema Registry frames. The libraries load on first use, since settings import this."""

import io
import json
from functools import lru_cache
from typing import Any, Self
from urllib.parse import quote, urlsplit

from pydantic import Field, FilePath, PositiveFloat, SecretStr, model_validator

from slatewise.features.config import Config
from slatewise.features.decoding import FRAME_BYTES
from slatewise.features.errors import DeadLetterError, RewindError, SlatewiseError

_SCHEMAS_CACHED = 1000
#: The registry's own code for an unknown id. A bare 404 is more likely a wrong URL, or a proxy.
_SCHEMA_NOT_FOUND = 40403


class RegistryConfig(Config):
    url: str = Field(pattern=r"^https?://")
    """The Schema Registry's address."""
    username: SecretStr | None = None
    """For basic authentication: a user name or an API key."""
    password: SecretStr | None = None
    """For basic authentication: a password or an API secret."""
    token: SecretStr | None = None
    """A bearer token, in place of the two above."""
    ca_file: FilePath | None = None
    """Certificates to trust, for a private authority."""
    timeout_s: PositiveFloat = 5
    """How long to wait for an answer."""

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if "@" in urlsplit(self.url).netloc:
            raise ValueError("give credentials as username and password, not in the url, which is logged")
        if (self.username is None) != (self.password is None) or (self.token and self.username):
            raise ValueError("give both username and password, or a token")
        return self


class AvroReader:
    def __init__(self, registry: RegistryConfig) -> None:
        try:
            import fastavro
            import requests
        except ImportError as error:
            raise SlatewiseError("Avro sources need an extra: pip install 'slatewise[avro]'") from error
        self._fastavro = fastavro
        self._registry = registry
        self._http = requests.Session()
        if registry.username and registry.password:
            self._http.auth = (registry.username.get_secret_value(), registry.password.get_secret_value())
        if registry.token:
            self._http.headers["Authorization"] = f"Bearer {registry.token.get_secret_value()}"
        self._schema = lru_cache(_SCHEMAS_CACHED)(self._fetch_schema)

    def read(self, raw: bytes) -> Any:
        if raw[:1] != b"\0" or len(raw) < FRAME_BYTES:
            raise DeadLetterError("format", "the payload does not start with a Schema Registry frame")
        schema = self._schema(int.from_bytes(raw[1:FRAME_BYTES]))
        return self._fastavro.schemaless_reader(io.BytesIO(raw[FRAME_BYTES:]), schema, None)

    def _fetch_schema(self, schema_id: int) -> Any:
        entry = self._get(f"schemas/ids/{schema_id}")
        if entry is None:
            raise DeadLetterError("format", f"the Schema Registry has no schema with the id {schema_id}")
        if (kind := entry.get("schemaType", "AVRO")) != "AVRO":
            raise DeadLetterError("format", f"schema {schema_id} is {kind}, not Avro")
        return self._parse(entry, {})

    def _parse(self, entry: dict[str, Any], named: dict[str, Any]) -> Any:
        for reference in entry.get("references") or ():
            if reference["name"] not in named:
                path = f"subjects/{quote(reference['subject'], safe='')}/versions/{reference['version']}"
                if (referred := self._get(path)) is None:
                    raise DeadLetterError("format", f"the Schema Registry has nothing at {path}")
                self._parse(referred, named)
        return self._fastavro.parse_schema(json.loads(entry["schema"]), named)

    def _get(self, path: str) -> dict[str, Any] | None:
        """A schema's entry, or None if there is no such schema. Any other failure is not the record's."""
        registry = self._registry
        try:
            response = self._http.get(
                f"{registry.url.rstrip('/')}/{path}",
                timeout=registry.timeout_s,
                verify=str(registry.ca_file) if registry.ca_file else True,
            )
            answer = response.json() if response.status_code in (200, 404) else {}
            if "schema" in answer:
                return dict(answer)
            if answer.get("error_code") == _SCHEMA_NOT_FOUND:
                return None
            failure = f"HTTP {response.status_code}, and no schema"
        except Exception as error:
            failure = type(error).__name__  # the text may quote a header
        raise RewindError(f"the Schema Registry at {registry.url} failed for {path}: {failure}")
