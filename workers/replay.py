"""The engine with no broker: a recording in, slates and features out, and retraining by event time."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from time import time
from typing import IO

import numpy as np
import orjson

from slatewise.features.decoding import Decoder, decode
from slatewise.features.errors import DeadLetterError
from slatewise.features.events import CONSUMED, OUTCOMES
from slatewise.features.keys import text_key
from slatewise.features.messages import Incoming, Item, to_line, to_ms
from slatewise.features.sources import first_of, make_decoder
from slatewise.features.store import UserStore
from slatewise.models.files import Kind
from slatewise.workers.assembly import make_engine, make_feature_log, make_model_loader, make_store
from slatewise.workers.batches import Chunk, DeadLetter, split_records
from slatewise.workers.checkpoint import Pipeline
from slatewise.workers.engine import Engine, Result
from slatewise.workers.recordings import Progress, content_hash, read_lines, write_lines
from slatewise.workers.settings import Settings
from slatewise.workers.snapshots import restore_snapshot
from slatewise.workers.training import Trained, Training

Lines = Iterable[tuple[list[int], list[bytes]]]

DEAD_LETTERS_FILE = "dead-letters.jsonl"
CATALOG_FOLDER = "catalog"
#: Training is considered at multiples of this many lines, however the lines are batched.
_STEP_LINES = 1024
_LOG_ROWS_HELD = 100_000


@dataclass
class Summary:
    outcomes: Counter[str] = field(default_factory=Counter)
    items: int = 0
    slates: int = 0
    dead_letters: Counter[str] = field(default_factory=Counter)  # by reason
    trainings: list[Trained] = field(default_factory=list)
    valid: int = 0
    left_out: int = 0  # by a source's filter, or for being too late

    @property
    def events(self) -> int:
        return self.outcomes.total()


def recording_decoder(settings: Settings) -> Decoder:
    """A recording may also be a dump of the JSON topics that `[[sources]]` describe."""
    mapped = [make_decoder(source) for source in settings.sources if source.format == "json" and not source.decoder]
    if not mapped:
        return decode
    decode_mapped = first_of(mapped)

    def decode_either(raw: bytes) -> Incoming | None:
        try:
            return decode(raw)
        except DeadLetterError:
            return decode_mapped(raw)

    return decode_either


def load_saved_catalog(data_dir: Path, engine: Engine) -> None:
    """Add the items of earlier replays into this folder."""
    for path in sorted((data_dir / CATALOG_FOLDER).glob("*.jsonl")):
        chunks = (Chunk(path.name, lines, numbers, takes_events=False) for numbers, lines in read_lines(path))
        for items in split_records(chunks, 0, engine.catalog, []):
            assert isinstance(items, list)
            engine.add_items(items)


class Replay(ExitStack):
    """Use as a context manager, around calls of `play` or `play_file`."""

    def __init__(
        self,
        settings: Settings,
        on_result: Callable[[Result], None] | None = None,
        *,
        until_ms: int | None = None,
        store: UserStore | None = None,
    ) -> None:
        """With `until_ms` it is a backfill: later events are left out, and the live stream may repeat these."""
        super().__init__()
        self.summary = Summary()
        self.engine = make_engine(settings, backfill=until_ms is not None)
        self.loader = make_model_loader(settings)
        self.store = store or make_store(settings)
        self.callback(self.store.close)
        self.pipeline = Pipeline(self.engine, self.store, settings.store.cache_users)
        self.log = make_feature_log(settings, self.store)
        self._training = Training(settings.training, self.log, self.loader, self.engine.catalog, in_replay=True)
        self._settings, self._on_result, self._until_ms = settings, on_result, until_ms
        self._decode = recording_decoder(settings)
        self._watches, self._now_ms, self._unflushed = self.log.ledger().watches, 0, 0
        self._items: list[bytes] = []
        self._dead_letters: IO[bytes] | None = None
        self._priors_changed = False
        self._restored: list[str] = []
        load_saved_catalog(settings.data_dir, self.engine)
        self.engine.serving.swap(self.loader.intent, self.loader.candidates)

    def restore(self, snapshot: Path) -> None:
        self._restored = restore_snapshot(snapshot, self.store)

    def play_file(self, path: Path, progress: Progress | None = None) -> None:
        # A pipe can be read only once, and has no name that would tell a second replay of it.
        name = content_hash(path) if path.is_file() else secrets.token_hex(8)
        self.play(f"recording:{name}", read_lines(path, progress))

    def play(self, source: str, batches: Lines) -> None:
        """`source` names the lines' origin: lines of the same source and number count once."""
        stored = self.pipeline.resume([source]).get(source, 0)
        step = 0
        for numbers, lines in _cut_at_steps(batches):
            if numbers[0] // _STEP_LINES > step:
                step = numbers[0] // _STEP_LINES
                self._train_if_due()
            chunk = Chunk(source, lines, numbers, decoder=self._decode_and_keep_items)
            for output in self.pipeline.process([chunk], round(time() * 1000)):
                self._write_dead_letters(output.dead_letters, chunk, stored)
                if output.result:
                    self._take(output.result)
            self.pipeline.advance({source: numbers[-1] + 1})
            if self.pipeline.is_full:
                self._checkpoint()
            elif self._unflushed > _LOG_ROWS_HELD:
                self._flush_log()
        if self._until_ms is not None:
            self._train_if_due(at_once=True)
        if self._priors_changed:
            self.pipeline.refresh(self.pipeline.recent_users(self._settings.models.refresh_users))
        # A snapshot's users get their features only now, when the catalogue is there.
        while self._restored:
            self.pipeline.refresh(self._restored[-_STEP_LINES:])
            del self._restored[-_STEP_LINES:]
            if self.pipeline.is_full:
                self._checkpoint()
        self._save_items(source)
        self._checkpoint()

    def _decode_and_keep_items(self, raw: bytes) -> Incoming | None:
        message = self._decode(raw)
        self.summary.valid += 1
        if type(message) is Item:
            self._items.append(raw if self._decode is decode else to_line(message))
        elif message is None or (self._until_ms is not None and to_ms(message.timestamp) > self._until_ms):  # type: ignore[union-attr]
            self.summary.left_out += 1
            return None
        return message

    def _take(self, result: Result) -> None:
        self.summary.outcomes.update(dict(zip(OUTCOMES, result.outcome_counts.tolist(), strict=True)))
        self.summary.slates += len(result.slates)
        self._watches += int(result.outcome_counts[CONSUMED])
        if result.log:
            self._unflushed += len(result.log.notes)
            self._now_ms = max(self._now_ms, int(np.max(result.log.notes["time_ms"])))
        if self._on_result:
            self._on_result(result)

    def train(self, kind: Kind) -> None:
        """Train on all that has been played, and serve the result if it is promoted."""
        self._flush_log()
        with self.loader.files.folder.lease():
            self.summary.trainings.append(self._training.train(kind, self._now_ms, self._watches))
        self.loader.update(kind)
        self._priors_changed |= self.engine.serving.swap(self.loader.intent, self.loader.candidates)

    def _train_if_due(self, at_once: bool = False) -> None:
        for kind in self._training.due(self._now_ms, self._watches, at_once=at_once):
            self.train(kind)

    def _flush_log(self) -> None:
        self._unflushed = 0
        if self._settings.feature_log.enabled:
            with self.log.folder.lease():
                self.log.append(self.pipeline.take_log())
                self.log.tidy()

    def _checkpoint(self) -> None:
        self._flush_log()
        with self.pipeline.checkpoint():
            if self._dead_letters:
                self._dead_letters.flush()

    def _save_items(self, source: str) -> None:
        """Later replays into this folder, and `inspect`, need the catalogue too."""
        folder, name = self._settings.data_dir / CATALOG_FOLDER, f"{text_key(source):016x}.jsonl"
        self.summary.items += len(self._items)
        folder.mkdir(parents=True, exist_ok=True)
        if self._items:
            earlier = sorted(folder.glob("*.jsonl"))
            number = int(earlier[-1].name.partition("-")[0]) + 1 if earlier else 1
            with write_lines(folder / f"{number:06d}-{name}") as file:
                file.writelines(item.replace(b"\n", b" ") + b"\n" for item in self._items)
            for path in earlier:
                if path.name.endswith(name):
                    path.unlink()
        self._items = []

    def _write_dead_letters(self, letters: list[DeadLetter], chunk: Chunk, written_below: int) -> None:
        for letter in letters:
            self.summary.dead_letters[letter.reason[:200]] += 1
            if letter.offset >= written_below:
                path = self._settings.data_dir / DEAD_LETTERS_FILE
                self._dead_letters = self._dead_letters or self.enter_context(path.open("ab"))
                record = (chunk.values[chunk.position(letter.offset)] or b"").decode(errors="backslashreplace")
                entry = {"line": letter.offset, "reason": letter.reason, "source": letter.source, "record": record}
                self._dead_letters.write(orjson.dumps(entry) + b"\n")


def _cut_at_steps(batches: Lines) -> Iterator[tuple[list[int], list[bytes]]]:
    for numbers, lines in batches:
        cuts = (np.flatnonzero(np.diff(np.array(numbers) // _STEP_LINES)) + 1).tolist()
        for start, end in zip([0, *cuts], [*cuts, len(numbers)], strict=True):
            yield numbers[start:end], lines[start:end]
