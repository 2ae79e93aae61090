"""A folder on disk or at any fsspec URL, whose files appear whole or not at all."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from slatewise.features.errors import SlatewiseError

_LEASE_S, _RENEW_S, _RETRY_S = 20.0, 4.0, 0.2


class Folder:
    def __init__(self, url: str, endpoint_url: str | None = None) -> None:
        """`endpoint_url` is for `s3://` on a server other than Amazon's."""
        options = {"endpoint_url": endpoint_url} if endpoint_url and url.startswith("s3://") else {}
        try:
            self._fs, self._root = url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise SlatewiseError(f"cannot open a {url.partition('://')[0]}:// URL: {error}") from error
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.url: str = self._root if self._is_local else url.rstrip("/")

    def names(self, suffix: str = "", under: str = "") -> list[str]:
        try:
            paths = self._fs.ls(self._path(under).rstrip("/"), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rpartition("/")[2] for path in paths if path.endswith(suffix))

    def open(self, name: str) -> IO[bytes]:
        file: IO[bytes] = self._fs.open(self._path(name), "rb")
        return file

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        path = self._writable_path(name)
        if self._is_local:
            draft = f"{path}.{secrets.token_hex(4)}.tmp"
            self._fs.pipe_file(draft, data)
            self._fs.mv(draft, path)
        else:  # an object store's upload is atomic by itself
            self._fs.pipe_file(path, data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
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
                with suppress(OSError):
                    self.write(name, b"%f" % (time.time() + _LEASE_S))

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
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
        name = f"leases/{int(held[-1].partition('.')[0]) + 1 if held else 1:012d}.lease"
        try:
            self._fs.pipe_file(self._writable_path(name), b"%f" % (time.time() + _LEASE_S), mode="create")
        except FileExistsError:
            return None
        for old in held[:-8]:
            self.remove(f"leases/{old}")
        return name

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _writable_path(self, name: str) -> Any:
        path = self._path(name)
        if self._is_local:
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path
