"""Model files: versioned safetensors with a manifest, in a folder or at any fsspec URL. Nothing is pickled.

`<kind>/<version>.safetensors` is written first and `<version>.json` last, so a version exists only once it
is whole. The newest one is served, unless `<kind>/PINNED` names another.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError

from slatewise.features.compiled import Array
from slatewise.features.config import Config, Duration
from slatewise.features.errors import SlatewiseError
from slatewise.features.folder import Folder

MODEL_FORMAT = 1
Kind = Literal["intent", "candidates"]
KINDS: tuple[Kind, ...] = ("intent", "candidates")
#: What is served in place of each kind before any model. Either can be pinned.
NO_MODEL: dict[Kind, str] = {"intent": "counts", "candidates": "catalog"}


def kind_of(version: str) -> Kind:
    return "candidates" if version.startswith("candidates-") or version == NO_MODEL["candidates"] else "intent"


class RefusedModelError(SlatewiseError):
    """This version must not be served. The one before it goes on."""


class ModelsConfig(Config):
    url: str | None = None
    """A folder or fsspec URL for model files. Unset: `<data_dir>/models`."""
    pin: str | None = None
    """Serve this intent model, or `counts`, whatever is published or pinned there."""
    pin_candidates: str | None = None
    """Serve this candidate model, or `catalog`."""
    poll_interval: Duration = Field(timedelta(seconds=5), gt=timedelta(0))
    """How often a worker looks for another version."""
    keep: int = Field(20, ge=2)
    """Versions of each kind that are kept, beside a pinned one."""
    refresh_users: int = Field(50_000, ge=0)
    """After a swap, a worker refreshes the stored priors of up to this many of its latest users."""

    def pin_of(self, kind: Kind) -> str | None:
        return self.pin if kind == "intent" else self.pin_candidates


class Manifest(BaseModel):
    format: int = MODEL_FORMAT
    kind: Kind
    version: str = ""
    sha256: str = ""
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    parent: str | None = None
    """The version that it had to beat."""
    examples: int
    trained_until_ms: int
    skewness: float
    """Of the users' diversity scores. From 0.5 either way, the domain counts as skewed."""
    metrics: dict[str, dict[str, float]]
    """On the newest examples, which it did not train on."""
    details: dict[str, Any] = {}
    """What the kind needs to serve it."""


class Contender(NamedTuple):
    """A trained model, and how it did against the one being served."""

    manifest: Manifest
    tensors: dict[str, Array]
    is_better: bool
    verdict: str


class ModelFiles:
    def __init__(self, folder: Folder, config: ModelsConfig) -> None:
        self.folder, self.config = folder, config

    def versions(self, kind: Kind) -> list[str]:
        """Oldest first."""
        names = self.folder.names(".json", kind)
        return [name.removesuffix(".json") for name in names if name.startswith(f"{kind}-")]

    def pinned(self, kind: Kind) -> str | None:
        return self.config.pin_of(kind) or (self.folder.read(f"{kind}/PINNED") or b"").decode().strip() or None

    def preferred(self, kind: Kind) -> list[str]:
        """The versions to serve, best first: take the first that loads."""
        pinned = self.pinned(kind)
        return [pinned] if pinned else self.versions(kind)[::-1]

    def pin(self, kind: Kind, version: str | None) -> None:
        if version:
            self.folder.write(f"{kind}/PINNED", version.encode())
        else:
            self.folder.remove(f"{kind}/PINNED")

    def publish(self, manifest: Manifest, tensors: dict[str, Array]) -> Manifest:
        kind, versions = manifest.kind, self.versions(manifest.kind)
        data = safetensors.numpy.save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()})
        digest = hashlib.sha256(data).hexdigest()
        number = int(versions[-1].split("-")[1]) + 1 if versions else 1
        manifest = manifest.model_copy(update={"version": f"{kind}-{number:06d}-{digest[:8]}", "sha256": digest})
        self.folder.write(f"{kind}/{manifest.version}.safetensors", data)
        self.folder.write(f"{kind}/{manifest.version}.json", manifest.model_dump_json(indent=1).encode())
        for old in set(versions[: 1 - self.config.keep]) - {self.pinned(kind)}:
            self.folder.remove(f"{kind}/{old}.json")
            self.folder.remove(f"{kind}/{old}.safetensors")
        return manifest

    def manifest(self, kind: Kind, version: str) -> Manifest:
        if version not in self.versions(kind):
            raise RefusedModelError(f"there is no {kind} model {version!r} in {self.folder.url}")
        try:
            manifest = Manifest.model_validate_json(self.folder.read(f"{kind}/{version}.json") or b"")
        except ValidationError:
            raise RefusedModelError(f"{version}: its manifest is damaged") from None
        if manifest.format > MODEL_FORMAT:
            raise RefusedModelError(f"{version} has format {manifest.format}: upgrade Slatewise to serve it")
        return manifest.model_copy(update={"version": version})

    def read(self, kind: Kind, version: str) -> tuple[Manifest, dict[str, Array]]:
        manifest, data = (self.manifest(kind, version), self.folder.read(f"{kind}/{version}.safetensors") or b"")
        if hashlib.sha256(data).hexdigest() != manifest.sha256:
            raise RefusedModelError(f"{version}: its weights are cut short or changed")
        try:
            tensors = safetensors.numpy.load(data)
        except SafetensorError as error:
            raise RefusedModelError(f"{version}: its weights are unreadable: {error}") from error
        for name, tensor in tensors.items():
            if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
                raise RefusedModelError(f"{version}: {name} holds NaN or infinity")
        return manifest, tensors
