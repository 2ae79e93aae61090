"""A folder on disk or at any fsspec URL, whose files appear whole or not at all."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from slatewise.features.errors import RewindError, SlatewiseError

_LEASE_S, _RENEW_S, _RETRY_S = 20.0, 4.0, 0.2
_LEASES_KEPT = 8


def _lease_end() -> bytes:
    return b"%f" % (time.time() + _LEASE_S)


class Folder:
    """Where it is not on disk, each method raises RewindError when the storage fails."""

    def __init__(self, url: str, endpoint_url: str | None = None) -> None:
        """`endpoint_url` is for `s3://` on a server other than Amazon's."""
        options = {"endpoint_url": endpoint_url} if endpoint_url and url.startswith(("s3://", "s3a://")) else {}
        try:
            self._fs, self._root = url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            scheme = url.partition("://")[0]
            advice = "; install slatewise[s3]" if scheme.startswith("s3") else ""
            raise SlatewiseError(f"cannot open a {scheme}:// URL: {error}{advice}") from error
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.url: str = self._root if self._is_local else url.rstrip("/")

    def names(self, suffix: str = "", under: str = "") -> list[str]:
        with self._as_rewind(), suppress(FileNotFoundError):
            paths = self._fs.ls(self._path(under).rstrip("/"), detail=False)
            return sorted(path.rpartition("/")[2] for path in paths if path.endswith(suffix))
        return []

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._as_rewind(), self._fs.open(self._path(name), "rb") as file:
            yield file

    def read(self, name: str) -> bytes | None:
        with self._as_rewind(), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def write(self, name: str, data: bytes) -> None:
        path = self._writable_path(name)
        if self._is_local:
            draft = f"{path}.{secrets.token_hex(4)}.tmp"
            self._fs.pipe_file(draft, data)
            self._fs.mv(draft, path)
        else:  # an object store's upload is atomic by itself
            with self._as_rewind():
                self._fs.pipe_file(path, data)

    def remove(self, name: str) -> None:
        with self._as_rewind(), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    @contextmanager
    def lease(self, stop: threading.Event | None = None) -> Iterator[None]:
        """Be the only process that works in this folder. A lease that is no longer renewed runs out.

        Leases are numbered, and the next one is taken by creating its file, which only one process can.
        Raises InterruptedError if `stop` is set while waiting.
        """
        while not (name := self._take_lease()):
            if (stop or threading.Event()).wait(_RETRY_S):
                raise InterruptedError
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_RENEW_S):
                with suppress(OSError, RewindError):
                    self.write(name, _lease_end())

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(OSError, RewindError):  # it then runs out by itself
                self.write(name, b"0")

    def _take_lease(self) -> str | None:
        held = self.names(".lease", "leases")
        if held:
            # An empty file is one that its taker is still writing, or died while writing.
            path = f"leases/{held[-1]}"
            if (until := self.read(path)) is None:
                return None
            if float(until or self._fs.modified(self._path(path)).timestamp() + _LEASE_S) > time.time():
                return None
        number = f"{int(held[-1].partition('.')[0]) + 1 if held else 1:012d}.lease"
        # A taker that was held up may create a number that has been used and cleared away since.
        if not self._create(f"leases/{number}", _lease_end()) or self.names(".lease", "leases")[-1] != number:
            return None
        for old in held[:-_LEASES_KEPT]:
            self.remove(f"leases/{old}")
        return f"leases/{number}"

    def _create(self, name: str, data: bytes) -> bool:
        """False if the file was there already."""
        path = self._writable_path(name)
        with self._as_rewind():
            try:
                if self._is_local:  # where `pipe_file` would look first, and create afterwards
                    with self._fs.open(path, "xb") as file:
                        file.write(data)
                else:
                    self._fs.pipe_file(path, data, mode="create")
            except OSError:
                # S3 servers differ in how they word a lost race.
                if self._fs.exists(path):
                    return False
                raise
        return True

    @contextmanager
    def _as_rewind(self) -> Iterator[None]:
        """Each storage library has errors of its own for a server that is away."""
        try:
            yield
        except Exception as error:
            if self._is_local:
                raise
            raise RewindError(f"{self.url} failed: {error}") from error

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _writable_path(self, name: str) -> str:
        path = self._path(name)
        if self._is_local:
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path
