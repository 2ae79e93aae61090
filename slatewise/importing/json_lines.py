"""JSON Lines files as tables, whose columns are dotted paths."""

from collections.abc import Iterator, Sequence

from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.features.paths import Record, compile_path
from slatewise.features.sources import parse_json
from slatewise.importing.tables import Row
from slatewise.importing.text import TextFile

_MOST_JSON_PATHS = 2000


class JsonLinesTable:
    semicolons = False

    def __init__(self, text: TextFile) -> None:
        self.path, self.share_read, self._text = text.path, text.share_read, text
        self.doubts = text.doubts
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
