"""CSV, TSV, Parquet and JSON Lines files as rows of cells. A table can be read more than once."""

import csv
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol

import charset_normalizer
from fsspec.compression import compr
from fsspec.utils import infer_compression

from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.features.messages import MAX_MESSAGE_BYTES
from slatewise.features.paths import Record, compile_path
from slatewise.features.sources import parse_json
from slatewise.importing.options import ImportOptions

#: A row's line number, and its cells or the reason why it has none.
Row = tuple[int, Sequence[Any] | str]
#: Says how much a row's cells look like the header.
HeaderScore = Callable[[Sequence[str]], int]

_SAMPLE_BYTES = 1 << 21
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_MOST_JSON_PATHS = 2000


class Table(Protocol):
    path: Path
    columns: list[str]
    description: str
    #: Whether the file's dialect is that of the regions that write decimal commas.
    semicolons: bool
    #: The share of the file that the latest `rows` has read.
    share_read: Callable[[], float]

    def rows(self, columns: Sequence[str]) -> Iterator[Row]: ...


def open_table(path: Path, options: ImportOptions, header_score: HeaderScore) -> Table:
    if not path.is_file():
        raise SlatewiseError(f"cannot read {path}: {'it is not a file' if path.exists() else 'no such file'}")
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".xlsx", ".xls", ".ods"}:
        raise SlatewiseError(f"{path} is a workbook: save the sheet as CSV")
    if suffixes & {".parquet", ".pq"}:
        from slatewise.importing.parquet import ParquetTable

        return ParquetTable(path)
    text = _TextFile(path, options.encoding)
    if suffixes & {".jsonl", ".ndjson", ".json"}:
        return _JsonLinesTable(text)
    return _DelimitedTable(text, options.delimiter, header_score)


class _TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._tell: Callable[[], int] = int
        self.encoding = encoding or self._detect_encoding()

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


class _DelimitedTable:
    def __init__(self, text: _TextFile, delimiter: str | None, header_score: HeaderScore) -> None:
        self.path, self.share_read, self._text = text.path, text.share_read, text
        splitter = re.compile(f"[{re.escape(delimiter or _DELIMITERS)}]")
        head = [splitter.split(line) for line in islice(text.lines(), _LINES_ABOVE_HEADER)]
        merits = [(header_score(cells), sum(bool(cell.strip()) for cell in cells) > 1) for cells in head]
        if not any(cell.strip() for cells in head for cell in cells):
            raise SlatewiseError(f"{self.path} is empty")
        self._lines_above = merits.index(max(merits))
        header = next(islice(text.lines(), self._lines_above, None))
        csv.field_size_limit(MAX_MESSAGE_BYTES)
        try:
            if len(head[self._lines_above]) > 1:
                delimiter = delimiter or csv.Sniffer().sniff(header, _DELIMITERS).delimiter
            self._delimiter = delimiter or ","
            self.columns = [name.strip() for name in next(self._reader())]
        except csv.Error as error:
            raise SlatewiseError(
                f"cannot read the header of {self.path} ({error}): give --delimiter"
            ) from None
        while self.columns and not self.columns[-1]:
            self.columns.pop()
        self.semicolons = self._delimiter == ";"
        self.description = (
            f"{text.encoding} text split on {self._delimiter!r}, header on line {self._lines_above + 1}"
        )

    def _reader(self) -> Any:
        lines = islice(self._text.lines(), self._lines_above, None)
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        places, width = [self.columns.index(name) for name in columns], len(self.columns)
        reader = self._reader()
        header = next(reader)
        while True:
            line = self._lines_above + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self._lines_above + reader.line_num > line:  # it has swallowed the rows below it
                    raise SlatewiseError(
                        f"{self.path}, line {line}: a quote is left open ({error})"
                    ) from None
                yield line, f"cannot split the row: {error}"
                continue
            if not (cells and cells[0].strip()) and not "".join(cells).strip():
                continue
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                yield line, f"the header has {width} cells and this row has {len(cells)}"
            elif cells == header:
                yield line, "the row repeats the header"
            else:
                yield line, [cells[place] for place in places]


class _JsonLinesTable:
    semicolons = False

    def __init__(self, text: _TextFile) -> None:
        self.path, self.share_read, self._text = text.path, text.share_read, text
        self.description = f"JSON Lines in {text.encoding}"
        paths: dict[str, None] = {}
        for _, record in self._records():  # all of them, since a field may first appear late
            if isinstance(record, dict):
                _collect_paths(record, "", paths)
        if not paths:
            problem = next((f"line {line}: {reason}" for line, reason in self._records()), "it is empty")
            raise SlatewiseError(f"{self.path} must hold one JSON object on each line; {problem}")
        self.columns = list(paths)

    def _records(self) -> Iterator[tuple[int, Record | str]]:
        for line, text in enumerate(self._text.lines(), 1):
            if text.strip():
                try:
                    record = parse_json(text.encode())
                except DeadLetterError as error:
                    yield line, str(error)
                else:
                    yield line, record if isinstance(record, dict) else "the line is not a JSON object"

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        readers = [compile_path(name) for name in columns]
        for line, record in self._records():
            yield line, record if isinstance(record, str) else [read(record) for read in readers]


def _collect_paths(record: Record, prefix: str, paths: dict[str, None]) -> None:
    if len(paths) > _MOST_JSON_PATHS:
        return
    for key, value in record.items():
        inner = value[0] if type(value) is list and value else value
        if type(inner) is dict:
            _collect_paths(inner, f"{prefix}{key}.", paths)
        if type(inner) is not dict or key == "attributes":
            paths[prefix + key] = None
