"""Which version of each model to serve. A refused one is reported once, and the one before it goes on."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from slatewise.models.files import KINDS, NO_MODEL, Kind, ModelFiles, RefusedModelError
from slatewise.models.served_candidates import ServedCandidates

if TYPE_CHECKING:
    from slatewise.models.intent_model import IntentModel

logger = logging.getLogger(__name__)


class ModelLoader:
    def __init__(self, files: ModelFiles, families: Sequence[str]) -> None:
        self.files = files
        self.intent: IntentModel | None = None
        self.candidates: ServedCandidates | None = None
        self.refused: set[str] = set()
        self._families = families

    def load(self, kind: Kind, version: str) -> None:
        """Raises RefusedModelError, and then nothing has changed."""
        contents = None if version == NO_MODEL[kind] else self.files.read(kind, version)
        if kind == "candidates":
            self.candidates = ServedCandidates(*contents).warmed_up() if contents else None
        elif contents:
            from slatewise.models.intent_model import IntentModel

            self.intent = IntentModel(*contents, self._families)
        else:
            self.intent = None

    def version(self, kind: Kind) -> str:
        model = self.intent if kind == "intent" else self.candidates
        return model.version if model else NO_MODEL[kind]

    def update_all(self, strict: bool = False) -> None:
        """With `strict`, a version that the settings pin must load."""
        for kind in KINDS:
            if strict and (pinned := self.files.config.pin_of(kind)):
                self.load(kind, pinned)
            self.update(kind)

    def update(self, kind: Kind) -> None:
        for version in self.files.preferred(kind):
            try:
                # A refused version is tried again each time, since a copy may just not have been finished.
                if version != self.version(kind):
                    self.load(kind, version)
                return
            except RefusedModelError as error:
                if version not in self.refused:
                    logger.error("refused a model: %s", error)
                self.refused.add(version)
