"""CSV and its relatives as tables. The header is the line that names most of the columns we look for."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from slatewise.features.errors import SlatewiseError
from slatewise.features.messages import MAX_MESSAGE_BYTES
from slatewise.importing.tables import HeaderScore, Row
from slatewise.importing.text import TextFile

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 30


class DelimitedTable:
    def __init__(self, text: TextFile, delimiter: str | None, header_score: HeaderScore) -> None:
        self.path, self.share_read, self._text = text.path, text.share_read, text
        self.doubts = text.doubts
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
            raise SlatewiseError(f"cannot read the header of {self.path} ({error}): give --delimiter") from None
        while self.columns and not self.columns[-1]:
            self.columns.pop()
        self.semicolons = self._delimiter == ";"
        self.description = f"{text.encoding} text split on {self._delimiter!r}, header on line {self._lines_above + 1}"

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
                    raise SlatewiseError(f"{self.path}, line {line}: a quote is left open ({error})") from None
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
