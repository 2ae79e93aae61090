"""The pipeline by itself, fed by hand."""

import json

from slatewise.settings import make_settings
from slatewise.workers.assembly import make_engine, make_memory_store, make_model_loader
from slatewise.workers.batches import Chunk
from slatewise.workers.checkpoint import Pipeline

NOW_MS = 1_800_000_000_000


def encode(messages):
    return [message if isinstance(message, bytes) else json.dumps(message).encode() for message in messages]


class InMemory:
    def __init__(self, settings=None, store=None, source="test"):
        self.settings = make_settings(settings)
        self.store = store or make_memory_store(self.settings)
        self.engine = make_engine(self.settings)
        if self.settings.models.url:
            loader = make_model_loader(self.settings)
            self.engine.serving.swap(loader.intent, loader.candidates)
        self.pipeline = Pipeline(self.engine, self.store, self.settings.store.cache_users)
        self.pipeline.resume([source])
        self.source, self.offset, self.slates, self.dead_letters, self.results, self.logs = (source, 0, [], [], [], [])

    def feed(self, messages, batch=1 << 30, checkpoint=True):
        lines = encode(messages)
        for start in range(0, len(lines), batch):
            values = lines[start : start + batch]
            chunk = Chunk(self.source, values, range(self.offset, self.offset + len(values)))
            for output in self.pipeline.process([chunk], NOW_MS):
                self.dead_letters += output.dead_letters
                if output.result:
                    self.results.append(output.result)
                    self.slates += [json.loads(slate.value) for slate in output.result.slates]
            self.offset += len(values)
            self.pipeline.advance({self.source: self.offset})
            if checkpoint:
                self.checkpoint()
        return self

    def checkpoint(self):
        with self.pipeline.checkpoint() as log:
            self.logs += [log] if log else []
        return self
