"""Recordings: messages as JSON Lines, plain or compressed, read as a stream and written atomically."""

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression
from xxhash import xxh3_64

from slatewise.features.errors import SlatewiseError
from slatewise.features.messages import MAX_MESSAGE_BYTES

#: Told how many of the file's bytes have been read so far.
Progress = Callable[[int], None]

_BLOCK_BYTES = 1 << 20
#: A file with a line this long is no recording, and may be a compression bomb.
_MAX_LINE_BLOCKS = 128
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def _codec(file: IO[bytes], path: Path, mode: str) -> IO[bytes]:
    stream: IO[bytes] = compr[infer_compression(path.name)](file, mode=mode)
    return stream


def read_lines(path: Path, progress: Progress | None = None) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield batches of (line numbers from 1, lines). Blank lines are passed over.

    A line past the message limit is cut a little beyond it: it is still refused, and never held whole.
    """
    try:
        with path.open("rb") as file, _codec(file, path, "rb") as stream:
            head = stream.read(_BLOCK_BYTES)
            if head.startswith(_BYTE_ORDER_MARKS):
                raise SlatewiseError(f"{path} is UTF-16; save it as UTF-8")
            block, unfinished, first = head.removeprefix(codecs.BOM_UTF8), b"", 1
            blocks_in_line = 0
            while block or unfinished:
                *lines, unfinished = (unfinished + (block or b"\n")).split(b"\n")
                if (blocks_in_line := 0 if lines else blocks_in_line + 1) > _MAX_LINE_BLOCKS:
                    raise SlatewiseError(
                        f"{path}: line {first} runs past {_MAX_LINE_BLOCKS} MiB; a message's limit is 1 MiB"
                    )
                unfinished = unfinished[: MAX_MESSAGE_BYTES + 2]
                numbers = [number for number, line in enumerate(lines, first) if line and not line.isspace()]
                if numbers:
                    yield numbers, [lines[number - first].removesuffix(b"\r") for number in numbers]
                first += len(lines)
                if progress:
                    progress(file.tell())
                block = stream.read(_BLOCK_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise SlatewiseError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def content_hash(path: Path) -> str:
    """Names a recording as a source of events, so that replaying it twice counts each once."""
    digest = xxh3_64()
    for _, lines in read_lines(path):
        digest.update(b"\n".join([*lines, b""]))
    return digest.hexdigest()


@contextmanager
def write_lines(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole. Its suffix picks the compression."""
    if path.exists() and not path.is_file():  # a pipe or device must not be replaced
        with path.open("wb") as device:
            yield device
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".slatewise-") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb", io.DEFAULT_BUFFER_SIZE * 32) as file, _codec(file, path, "wb") as stream:
            yield stream
        draft.replace(path)
