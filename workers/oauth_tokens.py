"""Tokens for SASL OAUTHBEARER: from a file, or from an endpoint that takes client credentials."""

import time
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from slatewise.features.errors import RewindError, SlatewiseError

_TIMEOUT_S = 10
_USED_SHARE_OF_LIFE = 0.5

#: Each connection logs in by itself, and endpoints limit how often they grant. A token, and until when.
_granted: dict[tuple[object, ...], tuple[SecretStr, float]] = {}


def read_token(path: Path) -> str:
    try:
        token = path.read_text().strip()
    except OSError as error:
        raise RewindError(f"cannot read kafka.sasl.token_file {path}: {error.strerror}") from None
    if not token:
        raise RewindError(f"kafka.sasl.token_file {path} is empty")
    return token


def request_token(url: str, client_id: str | None, secret: SecretStr | None, scope: str | None) -> str:
    """Errors quote neither the URL nor the answer, since either may hold a secret."""
    import requests

    asker = (url, client_id, secret, scope)
    if asker in _granted and time.monotonic() < _granted[asker][1]:
        return _granted[asker][0].get_secret_value()
    # As bytes, since requests would send text in Latin-1.
    login: Any = ((client_id or "").encode(), secret.get_secret_value().encode() if secret else b"")
    form = {"grant_type": "client_credentials", "scope": scope}
    try:
        response = requests.post(url, data=form, auth=login, timeout=_TIMEOUT_S)
    except OSError as error:
        raise RewindError(f"cannot reach kafka.sasl.token_url: {type(error).__name__}") from None
    if not response.ok:
        status = response.status_code
        may_pass = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
        raise (RewindError if may_pass else SlatewiseError)(f"kafka.sasl.token_url answered with status {status}")
    try:
        grant = response.json()
        token, life_s = str(grant["access_token"]), float(grant.get("expires_in") or 0)
    except (ValueError, KeyError, TypeError):
        raise SlatewiseError("kafka.sasl.token_url did not answer with an access_token") from None
    _granted[asker] = SecretStr(token), time.monotonic() + life_s * _USED_SHARE_OF_LIFE
    return token
