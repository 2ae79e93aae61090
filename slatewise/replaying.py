"""What the `replay` command and the Python API share: a replay's settings, and its summary."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slatewise.features.errors import SlatewiseError
from slatewise.models.files import NO_MODEL, kind_of
from slatewise.settings import make_settings
from slatewise.terminal import say, show_table
from slatewise.workers.assembly import make_model_files
from slatewise.workers.replay import DEAD_LETTERS_FILE, Summary
from slatewise.workers.settings import Settings
from slatewise.workers.snapshots import snapshot_models

_REASONS_SHOWN = 5


def replay_settings(
    configured: Settings,
    scratch: Path | None,
    *,
    slates: bool = True,
    snapshot: Path | None = None,
    models: Iterable[str] = (),
) -> Settings:
    """With a `scratch` folder, nothing is written anywhere else. Pinned models are read where they are."""
    values: dict[str, Any] = configured.model_dump(exclude_unset=True)
    if scratch:
        values["data_dir"] = scratch
        for section, key in (("store", "url"), ("feast", "repo"), ("models", "url"), ("feature_log", "url")):
            values.get(section, {}).pop(key, None)
    if not slates:
        for section in (values.setdefault("slates", {}), *values.get("experiment", {}).get("variants", {}).values()):
            section["on_watch"] = False
    pins = {kind: pin for kind in NO_MODEL if (pin := configured.models.pin_of(kind))}
    pins |= (snapshot_models(snapshot) if snapshot else {}) | {kind_of(version): version for version in models}
    if not pins:
        return make_settings(values)
    pins = NO_MODEL | pins
    pinning = {
        "url": make_model_files(configured).folder.url,
        "pin": pins["intent"],
        "pin_candidates": pins["candidates"],
    }
    return make_settings(values, {"models": pinning, "training.enabled": False})


def finish_replay(summary: Summary, data_dir: Path, strict: bool) -> None:
    """Print what happened. Raises if the run must count as failed."""
    counts, bad = summary.outcomes, summary.dead_letters.total()
    say(
        f"Replayed {summary.items:,} items and {summary.events:,} events ({counts['consumed']:,} consumed, "
        f"{counts['skipped']:,} skips or heartbeats, "
        f"{counts['duplicate']:,} duplicates, {counts['requested']:,} requests). "
        f"Built {summary.slates:,} slates."
    )
    if counts["ignored"]:
        say(f"{counts['ignored']:,} events of this recording were in the store already, and got no slate.")
    if summary.left_out:
        say(f"{summary.left_out:,} records were left out, by --until or a source's filter.")
    if summary.trainings:
        latest = {trained.kind: trained.version for trained in summary.trainings if trained.version}
        say(f"Trained {len(summary.trainings)} times. Newest models: {', '.join(latest.values()) or 'none'}.")
    if bad:
        title = f"{bad:,} dead letter{'s' * (bad > 1)}, in {data_dir / DEAD_LETTERS_FILE}"
        show_table(
            title,
            ("records", "reason"),
            [(n, reason) for reason, n in summary.dead_letters.most_common(_REASONS_SHOWN)],
        )
    if not summary.valid:
        raise SlatewiseError("the recording has no valid record")
    if bad and strict:
        raise SlatewiseError(f"{bad:,} records were bad, and --strict was given")
