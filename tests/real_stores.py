"""Shared by the tests of Redis, S3 and Feast: a stream of events, and a replay of it into real stores."""

import sys
from contextlib import chdir
from unittest import mock

import orjson

from slatewise.settings import make_settings
from slatewise.simulator import Simulator
from slatewise.workers.replay import Replay
from tests.helpers import NO_TRAINING, T0


def simulated(users=40, days=3):
    simulator = Simulator(seed=2, users=users, items=200)
    return simulator.items + simulator.run(days, requests=False)


def settings_for(data_dir, settings=None):
    return make_settings(NO_TRAINING | {"data_dir": data_dir} | (settings or {}))


def replay_into(data_dir, messages, settings=None, source="first"):
    """Messages count once for each `source`."""
    lines = list(map(orjson.dumps, messages))
    with Replay(settings_for(data_dir, settings)) as run:
        run.play(source, [(list(range(1, len(lines) + 1)), lines)])
    return run.summary


def feast_command(repo, *arguments):
    """Feast's command line in this process, which has imported Feast already."""
    from click.testing import CliRunner
    from feast.cli.cli import cli

    with chdir(repo), mock.patch.object(sys, "path", [*sys.path]):
        done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    for file in repo.glob("*.py"):
        sys.modules.pop(file.stem, None)
    assert done.exit_code == 0, done.output
    return done.output


def historical(repo, features, moments, key="user_id"):
    """The features' values at each (user, seconds after T0), in that order."""
    import pandas as pd
    from feast import FeatureStore

    users, seconds = zip(*moments, strict=True)
    times = pd.to_datetime([T0 + second for second in seconds], unit="s", utc=True)
    asked = pd.DataFrame({key: users, "event_timestamp": times, "place": range(len(users))})
    table = FeatureStore(repo_path=str(repo)).get_historical_features(asked, features).to_arrow()
    rows = table.sort_by("place").to_pylist()
    return [tuple(row[feature.partition(":")[2]] for feature in features) for row in rows]
