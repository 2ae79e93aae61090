"""Lints a recording in one pass. Memory grows with its catalogue, and not with its events."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from slatewise.features.decoding import Decoder, decode
from slatewise.features.errors import DeadLetterError
from slatewise.features.messages import MAX_AHEAD_MS, Event, Item, Request, Watch, from_ms, to_ms
from slatewise.plausibility import START_OF_1971_MS, UnitSamples
from slatewise.workers.recordings import Progress, read_lines

#: Each kind of finding, in the order of the report, with what it means for a run.
FINDINGS = {
    "invalid": "invalid lines, which become dead letters",
    "units": "fields that may be in the wrong unit",
    "early": "events dated in 1970 or before: the timestamp's unit may be wrong",
    "overlong": "watches over 100 times as long as their item: a unit may be wrong",
    "order": "events earlier than one above them: a late watch never moves its session back",
    "duplicate": "duplicate events, which count once",
    "unknown_item": "watches of items that no line above describes: they count, with no topics or creator",
    "no_watch_s": "watches with neither watch_s nor consumed, which count as consumed",
    "no_topics": "items with no topics",
    "no_creator_id": "items with no creator_id",
    "no_duration_s": "items with no positive duration_s",
}
EXAMPLES_KEPT = 3
#: A duplicate is found if it is within this many events of the first.
DUPLICATE_WINDOW = 200_000
_OVERLONG_RATIO = 100


@dataclass
class Finding:
    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class CheckReport:
    #: Valid messages by type, and under "filtered" the lines that the decoder passed over.
    counts: Counter[str] = field(default_factory=Counter)
    #: By the keys of FINDINGS. A kind that was not found is absent.
    findings: dict[str, Finding] = field(default_factory=dict)
    first_ms: int | None = None
    last_ms: int | None = None

    def passes(self, strict: bool = False) -> bool:
        """It must hold a message and no invalid line, and if `strict`, no other finding either."""
        holds_messages = self.counts.total() > self.counts["filtered"]
        return holds_messages and not (self.findings if strict else "invalid" in self.findings)

    def describe(self) -> str:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(self.counts.items()))
        lines = [f"Messages: {counts or 'none'}"]
        if self.first_ms is not None and self.last_ms is not None:
            first, last = (f"{from_ms(ms):%Y-%m-%d %H:%M:%S}" for ms in (self.first_ms, self.last_ms))
            lines.append(f"Events from {first} to {last} UTC")
        for kind, meaning in FINDINGS.items():
            if finding := self.findings.get(kind):
                lines.append(f"{'Error' if kind == 'invalid' else 'Warning'}: {meaning} ({finding.count:,})")
                lines += [f"  {example}" for example in finding.examples]
        if self.passes(strict=True):
            lines.append("No problems found")
        return "\n".join(lines)


def check_recording(path: Path, decoder: Decoder = decode, progress: Progress | None = None) -> CheckReport:
    linter = _Linter()
    for numbers, lines in read_lines(path, progress):
        for number, line in zip(numbers, lines, strict=True):
            try:
                message = decoder(line)
                if isinstance(message, Item):
                    linter.check_item(number, message)
                elif message is not None:
                    linter.check_event(number, message)
            except DeadLetterError as error:
                linter.note("invalid", number, str(error))
            else:
                linter.report.counts[message.type if message else "filtered"] += 1
    return linter.finish()


class _Linter:
    def __init__(self) -> None:
        self.report = CheckReport()
        self._latest_allowed_ms = int(time.time() * 1000) + MAX_AHEAD_MS
        self._durations: dict[str, float] = {}
        self._samples = UnitSamples()
        self._latest_line = 0
        # An event's hash to its line, in two generations: dropping the older one keeps memory bounded.
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def note(self, kind: str, line: int, detail: str) -> None:
        finding = self.report.findings.setdefault(kind, Finding())
        finding.count += 1
        if finding.count <= EXAMPLES_KEPT:
            finding.examples.append(f"line {line}: {detail}")

    def check_item(self, line: int, item: Item) -> None:
        duration_s = self._durations[item.item_id] = max(item.duration_s or 0, 0)
        if item.deleted:
            return
        self._samples.add("duration_s", duration_s)
        present = {"topics": any(item.topics or ()), "creator_id": item.creator_id, "duration_s": duration_s}
        for name, value in present.items():
            if not value:
                self.note(f"no_{name}", line, f"item {item.item_id!r}")

    def check_event(self, line: int, event: Event) -> None:
        report, time_ms = self.report, to_ms(event.timestamp)
        if time_ms > self._latest_allowed_ms:
            raise DeadLetterError("limit", f"timestamp: {event.timestamp:%Y-%m-%d} is more than a day ahead")
        if time_ms < START_OF_1971_MS:
            self.note("early", line, event.timestamp.isoformat())
            time_ms = max(time_ms, 0)  # year 1 with an offset has no UTC date
        if report.last_ms is None or time_ms >= report.last_ms:
            report.last_ms, self._latest_line = time_ms, line
        else:
            behind_s = (report.last_ms - time_ms) / 1000
            self.note("order", line, f"{behind_s:,.3f} s before line {self._latest_line}")
        if report.first_ms is None or time_ms < report.first_ms:
            report.first_ms = time_ms
        if isinstance(event, Watch):
            self._check_watch(line, event)
            self._check_repeat(line, (event.user_id, event.event_id or (event.item_id, event.timestamp)))
        elif isinstance(event, Request) and event.request_id:
            self._check_repeat(line, (event.user_id, "request", event.request_id))

    def _check_watch(self, line: int, watch: Watch) -> None:
        self._samples.add("watch_s", watch.watch_s)
        if watch.watch_s is None and watch.consumed is None:
            self.note("no_watch_s", line, f"item {watch.item_id!r}")
        duration_s = self._durations.get(watch.item_id)
        if duration_s is None:
            self.note("unknown_item", line, f"item {watch.item_id!r}")
        elif watch.watch_s and 0 < duration_s * _OVERLONG_RATIO < watch.watch_s:
            self.note("overlong", line, f"watch_s is {watch.watch_s:g}, and duration_s is {duration_s:g}")

    def _check_repeat(self, line: int, identity: tuple[object, ...]) -> None:
        key = hash(identity)
        if first := self._recent.get(key) or self._older.get(key):
            self.note("duplicate", line, f"repeats line {first}")
            return
        self._recent[key] = line
        if len(self._recent) >= DUPLICATE_WINDOW:
            self._older, self._recent = self._recent, {}

    def finish(self) -> CheckReport:
        if doubts := list(self._samples.doubts().values()):
            self.report.findings["units"] = Finding(len(doubts), doubts)
        return self.report
