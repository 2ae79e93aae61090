"""What a secured cluster adds, on loopback: certificates, a TLS and SASL front, and a token endpoint."""

import asyncio
import hashlib
import hmac
import json
import secrets
import ssl
import struct
import threading
from base64 import b64decode, b64encode
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import trustme
from cryptography.hazmat.primitives import serialization

USER = "feed-team"
PASSWORD = "pä ss,=w\"o'rd#hunter2"
TOKEN = "token.hunter2.signed"
KEY_PASSWORD = "key-hunter2"
#: Every secret has this in it, in a form that quoting and escaping leave alone.
TELLTALE = "hunter2"
#: For a Redis user, as docs/security.md gives them.
LEAST_RIGHTS = "~* +info +eval +get +set +hget +hgetall +hset +hdel +expire +scan +select +cluster|slots +command"

_SASL_HANDSHAKE, _API_VERSIONS, _SASL_AUTHENTICATE = 17, 18, 36
_UNSUPPORTED_MECHANISM, _AUTHENTICATION_FAILED = 33, 58


class Certificates:
    """PEM files. `stranger` is an authority that signed nothing here."""

    def __init__(self, folder):
        def write(name, pem):
            (folder / name).write_bytes(pem)
            return folder / name

        authority = trustme.CA()
        server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("worker.test")
        self.ca = write("ca.pem", authority.cert_pem.bytes())
        self.stranger = write("stranger.pem", trustme.CA().cert_pem.bytes())
        self.server = write("server.pem", server.private_key_and_cert_chain_pem.bytes())
        self.client = write("client.pem", client.cert_chain_pems[0].bytes())
        self.client_key = write("client.key", client.private_key_pem.bytes())
        locked = serialization.load_pem_private_key(client.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(KEY_PASSWORD.encode()),
        )
        self.locked_client_key = write("locked.key", locked)

    def server_context(self, mutual=False):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.ca)
        context.load_cert_chain(self.server)
        context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
        return context


# A login is a generator that is sent the client's messages. It returns its last answer, or None to refuse.


def _plain():
    return b"" if (yield).decode().split("\0")[1:] == [USER, PASSWORD] else None


def _bearer():
    if f"\x01auth=Bearer {TOKEN}\x01".encode() in (yield):
        return b""
    yield b'{"status":"invalid_token"}'
    return None


def _scram(digest):
    opening = (yield).removeprefix(b"n,,")
    said, salt = dict(part.split(b"=", 1) for part in opening.split(b",")), secrets.token_bytes(16)
    challenge = b"r=%bx,s=%b,i=4096" % (said[b"r"], b64encode(salt))
    closing_words, _, proof = (yield challenge).rpartition(b",p=")
    transcript = b",".join((opening, challenge, closing_words))
    salted = hashlib.pbkdf2_hmac(digest, PASSWORD.encode(), salt, 4096)
    client_key, server_key = (hmac.digest(salted, name, digest) for name in (b"Client Key", b"Server Key"))
    signature = hmac.digest(hashlib.new(digest, client_key).digest(), transcript, digest)
    recovered = bytes(a ^ b for a, b in zip(b64decode(proof), signature, strict=True))
    if (said[b"n"], recovered) != (USER.encode(), client_key):
        return None
    return b"v=" + b64encode(hmac.digest(server_key, transcript, digest))


_LOGINS = {
    "PLAIN": _plain,
    "OAUTHBEARER": _bearer,
    "SCRAM-SHA-256": lambda: _scram("sha256"),
    "SCRAM-SHA-512": lambda: _scram("sha512"),
}


def _sized(data, width):
    return len(data).to_bytes(width) + data


async def _read_frame(reader):
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


def _offering_sasl(versions):
    """An ApiVersions response of version 0 to 2, with the two SASL calls put in."""
    end = 10 + 6 * int.from_bytes(versions[6:10])
    offered = {key: (low, high) for key, low, high in struct.iter_unpack(">hhh", versions[10:end])}
    offered |= dict.fromkeys((_SASL_HANDSHAKE, _SASL_AUTHENTICATE), (0, 1))
    entries = b"".join(struct.pack(">hhh", key, *span) for key, span in offered.items())
    return versions[:6] + len(offered).to_bytes(4) + entries + versions[end:]


class SecureFront:
    """Stands before a mock cluster, which then advertises it. Only a client that logs in is let through."""

    def __init__(self, cluster, tls=None, mechanism=None):
        self._upstream, self._mechanism = cluster.address.split(":"), mechanism
        self._runner, self._stop = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        self._server = self._runner.run(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls))
        port = self._server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        cluster.advertise("127.0.0.1", port)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._server.get_loop().call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self):
        with self._runner, closing(self._server):
            self._runner.run(self._stop.wait())

    async def _serve(self, reader, writer):
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            from_broker, to_broker = await asyncio.open_connection(*self._upstream)
            with closing(to_broker):
                if not self._mechanism or await self._log_in(reader, writer, from_broker, to_broker):
                    await asyncio.gather(_copy(reader, to_broker), _copy(from_broker, writer))

    async def _log_in(self, reader, writer, from_broker, to_broker):
        login, is_over, answer = _LOGINS[self._mechanism](), False, None
        next(login)
        while not is_over:
            frame = await _read_frame(reader)
            api, version, correlation, name_size = struct.unpack_from(">hh4sh", frame)
            body = frame[10 + name_size :]
            if api == _API_VERSIONS:
                to_broker.write(_sized(frame, 4))
                reply = _offering_sasl(await _read_frame(from_broker))
            elif api == _SASL_HANDSHAKE:
                error = 0 if body[2:] == self._mechanism.encode() else _UNSUPPORTED_MECHANISM
                reply = correlation + struct.pack(">hi", error, 1) + _sized(self._mechanism.encode(), 2)
            elif api == _SASL_AUTHENTICATE:
                try:
                    answer = login.send(body[4:])
                except StopIteration as end:
                    is_over, answer = True, end.value
                error, text = (_AUTHENTICATION_FAILED, b"wrong credentials") if answer is None else (0, b"")
                reply = correlation + error.to_bytes(2) + _sized(text, 2) + _sized(answer or b"", 4)
                reply += bytes(8 * version)  # a session that never ends
            else:
                return False
            writer.write(_sized(reply, 4))
        return answer is not None


class TokenEndpoint:
    """Grants TOKEN to USER and PASSWORD. Set `failure` to a status to refuse everyone with it."""

    def __init__(self):
        self.forms, self.failure, self.life_s = [], None, 3600
        endpoint, login = self, "Basic " + b64encode(f"{USER}:{PASSWORD}".encode()).decode()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                endpoint.forms.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
                self.send_response(endpoint.failure or (200 if self.headers["Authorization"] == login else 401))
                self.end_headers()
                self.wfile.write(json.dumps({"access_token": TOKEN, "expires_in": endpoint.life_s}).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/{secrets.token_hex(4)}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def files_with_a_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and TELLTALE.encode() in path.read_bytes()]
