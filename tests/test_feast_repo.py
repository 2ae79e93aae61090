"""Our own Feast repo, as Feast's stock commands and client use it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import slatewise
from slatewise.features.views import LIVE_VIEWS, LOGGED_VIEWS
from slatewise.workers.assembly import make_store
from tests.helpers import NO_TRAINING, catalog, feast_features, forget, request, watch
from tests.real_stores import feast_command, historical, replay_into, settings_for

WATCHES = "user_diversity_logged:lifetime_watches"
EARLY = [*catalog(), watch("ann", "i1", 10), watch("bob", "i2", 20), watch("ann", "i3", 30)]

STOCK_CLIENT = """
import json, sys
sys.modules["slatewise"] = None
from feast import FeatureStore
from feast.cli.cli import cli
cli(["apply"], standalone_mode=False)
cli(["materialize-incremental", "2030-01-01T00:00:00"], standalone_mode=False)
found = FeatureStore(".").get_online_features(["user_session:watch_count"], [{"user_id": "ann"}])
print(json.dumps(found.to_dict()))
"""


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    return {"store.url": request.getfixturevalue("redis_server").url} if request.param == "redis" else {}


def materialize(repo):
    feast_command(repo, "materialize", "2020-01-01T00:00:00", "2030-01-01T00:00:00")


def materialized(repo, *users):
    from feast import FeatureStore

    found = FeatureStore(repo_path=str(repo)).get_online_features([WATCHES], [{"user_id": user} for user in users])
    return found.to_dict()["lifetime_watches"]


def test_historical_features_are_those_of_their_moment(tmp_path):
    at_once = [request("ann", 50), watch("ann", "i4", 50), watch("ann", "i5", 50, watch_s=1), watch("ann", "i6", 50)]
    replay_into(tmp_path, EARLY + at_once)
    replay_into(tmp_path, [watch("ann", "i7", 40), request("ann", 9000)], source="late")

    features = [WATCHES, "user_session_logged:watch_count", "user_session_logged:skip_count"]
    expected = {
        ("ann", 9): (None, None, None),
        ("ann", 10): (1, 1, 0),
        ("ann", 29): (1, 1, 0),
        ("ann", 45): (2, 2, 0),  # the watch dated 40 had not arrived
        ("ann", 50): (5, 5, 1),
        ("ann", 9000): (5, 0, 0),
        ("bob", 50): (1, 1, 0),
        ("nobody", 50): (None, None, None),
    }
    assert historical(tmp_path / "feast", features, expected) == list(expected.values())


def test_the_last_logged_row_has_the_live_values(tmp_path):
    messages = [*EARLY, watch("ann", "i4", 30, watch_s=20)]
    replay_into(tmp_path, messages)
    live = {
        name: value
        for view in slatewise.replay(messages, NO_TRAINING).features["ann"].values()
        for name, value in view.items()
    }

    features = [f"{view}:{name}" for view, names in LOGGED_VIEWS.items() for name in names]
    (values,) = historical(tmp_path / "feast", features, [("ann", 30)])
    logged = {feature.partition(":")[2]: value for feature, value in zip(features, values, strict=True)}
    shared = live.keys() & logged.keys()
    assert len(shared) == 20
    assert {name: logged[name] for name in shared} == pytest.approx({name: live[name] for name in shared})


def test_materializing_leaves_newer_live_state_alone_and_forget_erases_it(tmp_path, store):
    repo, later = tmp_path / "feast", [watch("ann", "i4", 40)]
    replay_into(tmp_path, EARLY, store)
    replay_into(tmp_path, later, store | {"feature_log.enabled": False}, "not yet logged")
    materialize(repo)
    assert materialized(repo, "ann", "bob") == [2, 1]
    assert feast_features(repo, ["ann", "bob"]) == slatewise.replay(EARLY + later, NO_TRAINING).features

    replay_into(tmp_path, [forget("ann", 50)], store, "forget")
    assert materialized(repo, "ann", "bob") == [None, 1]
    materialize(repo)
    assert materialized(repo, "ann", "bob") == [None, 1]
    assert historical(repo, [WATCHES], [("ann", 45), ("bob", 45)]) == [(None,), (1,)]


def test_forget_erases_materialized_rows_of_a_user_who_returns_at_once(tmp_path, store):
    replay_into(tmp_path, EARLY, store)
    materialize(tmp_path / "feast")
    replay_into(tmp_path, [forget("ann", 50), watch("ann", "i4", 51), watch("bob", "i4", 51)], store, "forget")
    assert materialized(tmp_path / "feast", "ann", "bob") == [None, 1]
    assert feast_features(tmp_path / "feast", ["ann"])["ann"]["user_diversity"]["lifetime_watches"] == 1


def test_a_moved_data_dir_works_again_after_any_start(tmp_path):
    replay_into(tmp_path / "before", EARLY)
    moved = (tmp_path / "before").rename(tmp_path / "ann's data [é]")
    assert feast_features(moved / "feast", ["ann"]).keys() == {"ann"}
    make_store(settings_for(moved)).close()
    assert historical(moved / "feast", [WATCHES], [("ann", 30)]) == [(2,)]
    materialize(moved / "feast")


def test_feast_alone_applies_and_reads_a_moved_repo(tmp_path):
    replay_into(tmp_path / "before", EARLY)
    repo = (tmp_path / "before").rename(tmp_path / "with spaces") / "feast"
    done = subprocess.run([sys.executable, "-c", STOCK_CLIENT], cwd=repo, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "Deleted" not in done.stdout
    assert json.loads(done.stdout.splitlines()[-1]) == {"user_id": ["ann"], "watch_count": [2]}
    assert historical(repo, [WATCHES], [("ann", 30)]) == [(2,)]


def test_the_manual_has_every_view_and_feature():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[1] / "docs" / "feast.md").read_text()))
    views = LIVE_VIEWS | LOGGED_VIEWS
    assert {*views, *(name for features in views.values() for name in features)} <= named
