"""Connect to Redis or a Redis Cluster, and say what its errors mean for the worker."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisCluster
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import AuthenticationError, NoPermissionError, RedisClusterException, RedisError
from redis.retry import Retry

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.store import StoreConfig

Client = Redis | RedisCluster


@contextmanager
def as_rewind() -> Iterator[None]:
    """What waiting cannot mend is a plain SlatewiseError."""
    try:
        yield
    except AuthenticationError as error:
        raise SlatewiseError(f"Redis refused the login (check store.url and store.password): {error}") from None
    except NoPermissionError as error:
        raise SlatewiseError(f"Redis's access rules do not allow this: {error}") from None
    except (RedisError, RedisClusterException) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise SlatewiseError(f"Redis's certificate is not trusted (check store.ca_file): {error}") from None
        raise RewindError(f"Redis failed: {error}") from None


def server_options(config: StoreConfig) -> dict[str, Any]:
    """Where the server is and how to get in, under redis-py's names."""
    assert config.url
    url = config.url.get_secret_value()
    try:
        parts, in_url = urlsplit(url), parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        in_url = {}
    # An unescaped password can pass for a host, a port or a path, and would then be shown in errors.
    if "host" not in in_url or not re.fullmatch(r"/?\d*", parts.path) or "@" in parts.query + parts.fragment:
        raise SlatewiseError(
            "store.url is not like redis://USER:PASSWORD@HOST:PORT/DB; percent-encode a password in it"
        )
    options = {"port": 6379, "password": config.password and config.password.get_secret_value()} | in_url
    options["ssl"] = bool(options.pop("connection_class", None))
    files = {"ca_certs": config.ca_file, "certfile": config.cert_file, "keyfile": config.key_file}
    for name, path in files.items():
        if path and not options["ssl"]:
            raise SlatewiseError("store.ca_file, cert_file and key_file need a store.url that begins with rediss://")
        if path and not path.is_file():
            raise SlatewiseError(f"store: there is no certificate or key file {path}")
        options[f"ssl_{name}"] = path and str(path.resolve())
    return {name: value for name, value in options.items() if value}


def connect(config: StoreConfig) -> Client:
    # Retrying is the worker's job, since it must also check for lost writes.
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0)}
    options |= {"socket_timeout": config.timeout_s, "socket_connect_timeout": config.timeout_s}
    options |= server_options(config)
    database = options.pop("db", 0)
    with as_rewind(), closing(Redis(**options)) as node:
        if not server_info(node, "cluster").get("cluster_enabled"):
            return Redis(db=database, **options)
        if database:
            raise SlatewiseError("store.url names a database, and a Redis Cluster has only number 0")
        return RedisCluster(**options)


def server_info(client: Redis, section: str) -> dict[str, Any]:
    info: Any = client.info(section)
    return dict(info)
