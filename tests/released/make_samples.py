"""Save a sample of every stored format: python -m tests.released.make_samples VERSION

Run it when a format gets a new version. The samples of earlier releases are never written again.
"""

import shutil
import sys
from pathlib import Path

from slatewise.settings import make_settings
from slatewise.simulator import Simulator, write_recording
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.replay import Replay
from slatewise.workers.snapshots import write_snapshot
from tests.helpers import forget, watch

USERS = ("viewer-0", "viewer-1")


def main(version):
    folder, simulator = Path(__file__).parent / version, Simulator(seed=1, users=12, items=60, creators=20)
    folder.mkdir()
    events = [*simulator.run(days=5, requests=False), watch(USERS[0], "v1", playback_id="p"), forget("gone")]
    model = {"edua": {"dimensions": 4, "aspects": 4}, "links": 4}
    settings = make_settings({"data_dir": folder, "training.candidates.model": model, "slates.on_watch": False})
    with Replay(settings, store=make_memory_store(settings), until_ms=1 << 50) as replay:
        replay.play_file(write_recording(folder / "recording.jsonl.gz", simulator.items + events))
        versions = {kind: replay.loader.version(kind) for kind in ("intent", "candidates")}
        write_snapshot(folder / "snapshot.jsonl.gz", replay.store, versions, str)
    for scrap in ("catalog", "models/leases", "feature-log/leases"):
        shutil.rmtree(folder / scrap)


if __name__ == "__main__":
    main(sys.argv[1])
