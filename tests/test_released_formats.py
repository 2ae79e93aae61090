"""What each release stored still opens, whole. The samples are of simulated viewers."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import slatewise
from slatewise.models.examples import example_columns, make_examples
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_feature_log, make_memory_store
from tests.helpers import NO_TRAINING, request, watch

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/recording.jsonl.gz"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def test_stored_users_and_models_carry_on_where_they_left_off(release):
    messages = [
        json.loads(line) for line in gzip.decompress((release / "recording.jsonl.gz").read_bytes()).splitlines()
    ]
    items, last = [m for m in messages if m["type"] == "item"], [m for m in messages if m["type"] == "watch"][-2]
    # A duplicate, a heartbeat, a forgotten user's old watch, and news: each needs another part of the state.
    more = [
        last,
        watch("viewer-0", "v1", playback_id="p"),
        watch("gone", "v1", -1),
        watch("viewer-1", "v2", 5 * 10**7),
        request("viewer-1"),
    ]
    resumed = slatewise.replay(items + more, {"data_dir": release}, snapshot=release / "snapshot.jsonl.gz")
    afresh = slatewise.replay(messages + more, NO_TRAINING)

    def counted(result):
        return {
            user: views["user_session"] | views["user_diversity"] | {"percentile": 0}
            for user, views in result.features.items()
        }

    assert (afresh.dead_letters, len(afresh.features)) == ([], 12)
    assert counted(resumed) == counted(afresh)
    assert [(slate.source, slate.model_version[:13]) for slate in resumed.slates] == [("model", "intent-000001")] * 2


def test_a_stored_feature_log_can_be_trained_on(release):
    settings = make_settings({"data_dir": release})
    log, families = make_feature_log(settings, make_memory_store(settings)), settings.intents.families
    examples = make_examples(log.newest(10**6, example_columns(families)), families)
    assert len(examples.rows) > log.ledger().watches - 12 > 200
