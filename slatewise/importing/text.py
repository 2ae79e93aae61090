"""A text file in any usual encoding, plain or compressed."""

import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer
from fsspec.compression import compr
from fsspec.utils import infer_compression

from slatewise.features.errors import SlatewiseError

_SAMPLE_BYTES = 1 << 21
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._tell: Callable[[], int] = int
        self.encoding = encoding or self._detect_encoding()
        self.doubts: Sequence[str] = ()
        if self.encoding == "cp1252" and not encoding:
            self.doubts = [f"{path} is not Unicode, and is read as Western European; if not, give --encoding"]

    def share_read(self) -> float:
        return self._tell() / max(self.path.stat().st_size, 1)

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as file:
                self._tell = lambda: 0 if file.closed else file.tell()
                yield compr[infer_compression(self.path.name.lower())](file, mode="rb")
        except (OSError, EOFError, zlib.error) as error:
            raise SlatewiseError(f"cannot read {self.path}: {error}") from error

    def _detect_encoding(self) -> str:
        with self._bytes() as stream:
            sample = stream.read(_SAMPLE_BYTES)
            while (more := stream.read(4)) and not more.isascii() and len(sample) < 2 * _SAMPLE_BYTES:
                sample += more  # so that the sample does not end within a character
        if (match := charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()) is None:
            raise SlatewiseError(f"cannot tell the encoding of {self.path}: give --encoding, such as cp1251")
        return match.encoding

    def lines(self) -> Iterator[str]:
        with self._bytes() as stream:
            try:
                text = io.TextIOWrapper(stream, self.encoding)
                yield text.readline().removeprefix("\ufeff")
                yield from text
            except (UnicodeError, LookupError) as error:
                problem = f"{self.path} is not {self.encoding} text ({error})"
                raise SlatewiseError(f"{problem}: give its --encoding, such as cp1252") from error
