"""Gives each message its line and its place in the recording, and keeps account of what looks wrong."""

import re
import time
from pathlib import Path
from typing import IO, Any

import orjson
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from slatewise.features.errors import SlatewiseError
from slatewise.features.messages import MAX_AHEAD_MS, MAX_MESSAGE_BYTES, Item, Watch, to_ms
from slatewise.importing.layout import Layout
from slatewise.importing.report import BAD_ROWS_SHOWN, ImportReport
from slatewise.plausibility import START_OF_1971_MS, UnitSamples

#: A line sorts by the key before it. An item's key starts with the hash of its id.
KEY_BYTES, ITEM_HASH_BYTES = 44, 32
_ITEM_KEY, _WATCH_KEY = b"%032x%012x", b"%012x%032x"
_TOTALS = ("total", "totals", "grand total", "sum")
_FLOAT_ID = re.compile(r"\d+\.0|\d[.,]\d+E\+\d\d")


class Ledger:
    def __init__(self, rejects: IO[bytes] | None) -> None:
        self.report = ImportReport()
        self._rejects = rejects
        self._latest_ms = int(time.time() * 1000) + MAX_AHEAD_MS
        self._item_hashes: dict[str, int] = {}
        self._samples = UnitSamples()
        #: What is odd to how often it was seen, and the last example.
        self._oddities: dict[str, tuple[int, object]] = {}
        self._untimed = 0

    def enter_watch(self, watch: Watch) -> bytes | str:
        """The keyed line, or the reason why the row is bad."""
        time_ms = to_ms(watch.timestamp)
        if not 0 <= time_ms <= self._latest_ms:
            when = "before 1970" if time_ms < 0 else "in the future"
            return f"the time {watch.timestamp:%Y-%m-%d} is {when}: check --unit or --date-format"
        self.report.watches += 1
        self._untimed += watch.watch_s is None and watch.consumed is None
        self._samples.add("watch_s", watch.watch_s)
        if time_ms < START_OF_1971_MS:
            self._note("watches dated in 1970, which may need --unit timestamp=UNIT", watch.timestamp)
        if self._item_hashes and watch.item_id not in self._item_hashes:
            self._note("watches of items that the item table lacks, which still count", watch.item_id)
        for name in (watch.user_id, watch.item_id):
            if ("." in name or "," in name) and _FLOAT_ID.fullmatch(name):
                self._note("ids that a spreadsheet may have rewritten as decimals, kept as written", name)
        text = _to_json(vars(watch))
        # Equal times go by a hash: row order varies, and id order is a pattern that a model could learn.
        return _WATCH_KEY % (time_ms, xxh3_128_intdigest(text)) + text

    def enter_item(self, item: Item, line: int) -> bytes | str:
        """The keyed line, or the reason why the row is bad."""
        described = item.title or item.creator_id or item.topics
        if item.duration_s and not described and item.item_id.casefold() in _TOTALS:
            return "the row looks like a total"
        try:
            text = _to_json(vars(item) | {"topics": item.topics or None})
        except orjson.JSONEncodeError as error:
            return f"attributes: {error}"
        if len(text) > MAX_MESSAGE_BYTES:
            return "the item is larger than a message's limit of 1 MiB"
        content = xxh3_64_intdigest(text)
        if self._item_hashes.get(item.item_id, content) != content:
            self._note("rows that describe an item differently from one above, and replace it", item.item_id)
        self._item_hashes[item.item_id] = content
        self.report.items = len(self._item_hashes)
        self._samples.add("duration_s", item.duration_s)
        return _ITEM_KEY % (xxh3_128_intdigest(item.item_id.encode()), line) + text

    def reject(self, path: Path, line: int, reason: str) -> None:
        self.report.bad_rows += 1
        if self.report.bad_rows <= BAD_ROWS_SHOWN:
            self.report.bad_row_examples.append(f"{path}, line {line}: {reason}")
        if self._rejects:
            self._rejects.write(orjson.dumps({"file": str(path), "line": line, "reason": reason}) + b"\n")

    def _note(self, oddity: str, example: object) -> None:
        self._oddities[oddity] = (self._oddities.get(oddity, (0,))[0] + 1, example)

    def conclude(self, layouts: list[Layout], strict: bool) -> None:
        """Refuse an import that has gone wrong as a whole, and warn of what looks wrong in the rest."""
        report, examples = self.report, "".join(f"\n  {text}" for text in self.report.bad_row_examples)
        for layout in layouts:
            if not (report.watches if layout.kind == "watch" else report.items):
                filtered = f" (--only passed over {report.filtered:,})" if report.filtered else ""
                raise SlatewiseError(f"{layout.table.path} has no usable rows{filtered}{examples}")
        if strict and report.bad_rows:
            raise SlatewiseError(f"bad rows: {report.bad_rows:,}, so nothing was written{examples}")
        for name, problem in self._samples.doubts().items():
            report.warnings.append(f"{problem}; if so, give --unit {name}=UNIT")
        for oddity, (count, example) in self._oddities.items():
            report.warnings.append(f"{oddity}: {count:,}, such as '{example}'")
        if self._untimed and any("watch_s" in layout.columns for layout in layouts):
            report.warnings.append(f"watches with no watch time, which count as consumed: {self._untimed:,}")


def _to_json(fields: dict[str, Any]) -> bytes:
    present = {name: value for name, value in fields.items() if value is not None}
    return orjson.dumps(present, option=orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE)
