"""The commands that need no broker, and the settings."""

import json
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import slatewise
from slatewise.settings import load_settings
from slatewise.simulator import write_recording
from tests.deployment import run
from tests.helpers import by_id, catalog, feast_features, item, request, watch
from tests.pipelines import encode
from tests.servers import free_port


def test_help_imports_nothing_heavy():
    script = "import sys, slatewise.cli\ntry: slatewise.cli.main()\nfinally: print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert "replay" in printed
    assert not {"torch", "feast", "numba", "numpy", "pydantic"} & set(printed.split())


def test_replay_goes_on_past_bad_lines_and_says_so(tmp_path):
    good = [*catalog(), watch("u", "i1"), watch("u", "i2", 1)]
    lines = encode([*good[:-1], b"", b"{oops", b"  ", good[-1]])
    (tmp_path / "r.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    done = run("replay", "r.jsonl", "--out", "slates.jsonl", cwd=tmp_path, settings={"slates.size": 3})
    data_dir = Path(re.search("Data directory: (.*)", done.stdout)[1])
    assert "1 dead letter" in done.stdout
    (letter,) = map(json.loads, (data_dir / "dead-letters.jsonl").read_text().splitlines())
    assert (letter["line"], letter["record"], letter["reason"][:12]) == (43, "{oops", "Invalid JSON")
    expected = slatewise.replay(good, {"slates.size": 3})
    assert list(map(json.loads, (tmp_path / "slates.jsonl").read_text().splitlines())) == list(
        by_id(expected.slates).values()
    )

    again = run("replay", "r.jsonl", "--data-dir", data_dir, "--strict", cwd=tmp_path, status=1)
    assert "2 events of this recording were in the store already" in again.stdout
    assert len((data_dir / "dead-letters.jsonl").read_text().splitlines()) == 1
    assert feast_features(data_dir / "feast", ["u"]) == expected.features

    # A later recording builds on the users and the catalogue that are there.
    write_recording(tmp_path / "next.jsonl", [watch("u", "i3", 2)])
    run("replay", "next.jsonl", "--data-dir", data_dir, cwd=tmp_path)
    assert feast_features(data_dir / "feast", ["u"]) == slatewise.replay([*good, watch("u", "i3", 2)]).features

    (tmp_path / "bad.jsonl").write_text("user,item\n1,2\n")
    assert "no valid record" in run("replay", "bad.jsonl", "--data-dir", data_dir, cwd=tmp_path, status=1).stderr
    assert "absent.jsonl" in run("replay", "absent.jsonl", cwd=tmp_path, status=1).stderr


def test_a_replay_leaves_the_configured_store_alone_unless_told(tmp_path, redis_server):
    (tmp_path / "slatewise.toml").write_text(f'data_dir = "production"\n[store]\nurl = "{redis_server.url}"')
    write_recording(tmp_path / "r.jsonl", [watch("u", "i")])
    assert "left alone" in run("replay", "r.jsonl", cwd=tmp_path).stdout
    assert (redis_server.client.dbsize(), (tmp_path / "production").exists()) == (0, False)


def test_inspect_shows_a_user_and_keeps_their_text_as_text(tmp_path):
    hostile = "[red]\x1b]0;title\x07[/red]"
    write_recording(
        tmp_path / "r.jsonl", [item("a", "ann", [hostile]), item("b", "ann", [hostile], title=hostile), watch("u", "a")]
    )
    run("replay", "r.jsonl", "--data-dir", "data", cwd=tmp_path)
    shown = run("inspect", "u", "--data-dir", "data", cwd=tmp_path).stdout
    assert re.search(r"watch_count=1.*explore +█+.* b +\[red\]\\x1b.*familiar", shown, re.DOTALL)
    assert "\x1b" not in shown
    assert "no user 'v'" in run("inspect", "v", "--data-dir", "data", cwd=tmp_path, status=1).stderr


def test_a_broker_that_is_away_is_named(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    done = run("topics", "--broker", address, "--set", "kafka.timeout_s=1", cwd=tmp_path, status=1)
    assert address in done.stderr
    assert "Traceback" not in done.stderr


def test_the_pytest_fixture_replays_in_process(slatewise_replay):
    result = slatewise_replay([*catalog(), watch("u", "i1"), request("v", item_ids=["i2"])], {"slates.size": 4})
    assert [len(slate.item_ids) for slate in result.slates_for("u")] == [4]
    assert result.features["u"]["user_session"]["watch_count"] == 1


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "slatewise.toml"


def test_flags_beat_variables_and_variables_beat_the_file(settings_file, monkeypatch):
    settings_file.write_text("[slates]\nsize = 1\ngamma = 1\non_watch = false\n[slates.weights]\ntopic = 2")
    monkeypatch.setenv("SLATEWISE_SLATES__SIZE", "2")
    monkeypatch.setenv("SLATEWISE_SLATES__GAMMA", "2")
    monkeypatch.setenv("SLATEWISE_SLATES__WEIGHTS__CREATOR", "0")
    monkeypatch.setenv("SLATEWISE_SERVICE_HOST", "set by Kubernetes")
    slates = load_settings(overrides={"slates.gamma": "3"}).slates
    assert (slates.on_watch, slates.size, slates.gamma) == (False, 2, 3)
    assert [slates.gamma_of(family) for family in ("topic", "creator", "exploration")] == pytest.approx([6, 0, 0.3])


@pytest.mark.parametrize("spelling", ["21600", '"6h"', '"6 h"', '"6 hours"', '"PT6H"', '"06:00:00"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_people_save_it(settings_file, spelling, encoding):
    settings_file.write_text(f"[training]\r\ninterval = {spelling}\r\n", encoding)
    assert load_settings().training.interval == timedelta(hours=6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[slates]\ngama = 1", "slates.gama: there is no such setting; did you mean gamma?"),
        ("[Slates]\ngamma = 1", "did you mean slates?"),
        ("[slates]\ngamma = 1,5", "not valid TOML.*line 2"),
        ("[slates]\ngamma = nan", "slates.gamma"),
        ("[slates.weights]\ntopics = 1", "no family is called 'topics'"),
        ("[store]\nurl = 'http://:hunter2@host'", "store.url: must begin with redis://"),
        ("[training]\ninterval = 'often'", "training.interval"),
    ],
)
def test_a_bad_setting_is_named(settings_file, text, message):
    settings_file.write_text(text)
    with pytest.raises(slatewise.SlatewiseError, match=message) as raised:
        load_settings()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["SLATEWISE_SLATES_SIZE", "SLATEWISE_SLATES__SISE"])
def test_an_unknown_variable_is_an_error(settings_file, monkeypatch, name):
    monkeypatch.setenv(name, "3")
    with pytest.raises(slatewise.SlatewiseError, match="no such setting"):
        load_settings()
