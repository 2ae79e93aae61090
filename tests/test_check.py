import pytest

from slatewise import check
from slatewise.check import check_recording
from slatewise.features.sources import SourceConfig, make_decoder
from tests.file_commands import run, write_json_lines

ITEM = {"type": "item", "item_id": "i", "creator_id": "c", "topics": ["t"], "duration_s": 30}
START = 1_700_000_000


def watch(seconds=0, **fields):
    return {"type": "watch", "user_id": "u", "item_id": "i", "timestamp": START + seconds, "watch_s": 9} | fields


@pytest.mark.parametrize(
    ("last", "kind", "example"),
    [
        ("{", "invalid", "Invalid JSON"),
        (watch(user_id=None), "invalid", "user_id"),
        (watch(timestamp="2999-01-01"), "invalid", "timestamp: 2999-01-01"),
        (watch(-5), "order", "5.000 s before line 2"),
        (watch(timestamp="2023-11-14T22:13:20Z"), "duplicate", "repeats line 2"),
        (watch(1, item_id="x"), "unknown_item", "item 'x'"),
        (watch(1, watch_s=None), "no_watch_s", "item 'i'"),
        (watch(1, watch_s=9000), "overlong", "watch_s is 9000"),
        (ITEM | {"topics": []}, "no_topics", "item 'i'"),
        (ITEM | {"creator_id": ""}, "no_creator_id", "item 'i'"),
        (ITEM | {"duration_s": 0}, "no_duration_s", "item 'i'"),
    ],
)
def test_each_fault_is_found_alone_with_its_line(tmp_path, last, kind, example):
    path = write_json_lines(tmp_path / "r.jsonl", [ITEM, watch(), "", last])
    findings = check_recording(path).findings
    assert {name: finding.count for name, finding in findings.items()} == {kind: 1}
    assert findings[kind].examples[0].startswith(f"line 4: {example}")
    assert run("check", path).exit_code == (kind == "invalid")
    assert run("check", path, "--strict").exit_code == 1


def test_a_clean_recording_passes_strictly_and_an_empty_one_fails(tmp_path):
    records = [ITEM, watch(event_id=1), watch(event_id=2), {"type": "item", "item_id": "i", "deleted": True}]
    result = run("check", write_json_lines(tmp_path / "r.jsonl", records), "--strict")
    assert (result.exit_code, "2 item, 2 watch" in result.stdout) == (0, True)
    assert run("check", write_json_lines(tmp_path / "r.jsonl", [])).exit_code == 1


def test_wrong_units(tmp_path):
    records = [ITEM | {"duration_s": 30_000}, *(watch(n - START, watch_s=9000) for n in range(5000))]
    findings = check_recording(write_json_lines(tmp_path / "r.jsonl", records)).findings
    assert [example.split()[0] for example in findings["units"].examples] == ["duration_s", "watch_s"]
    assert (findings["early"].count, len(findings["early"].examples)) == (5000, 3)


def test_only_recent_events_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "DUPLICATE_WINDOW", 10)
    records = [watch(event_id=number) for number in [*range(35), 0, 26]]
    findings = check_recording(write_json_lines(tmp_path / "r.jsonl", records)).findings
    assert findings["duplicate"].examples == ["line 37: repeats line 27"]


def test_a_sources_decoder_reads_foreign_lines(tmp_path):
    decoder = make_decoder(SourceConfig(topic="t", type="watch", filter={"type": "play"}))
    path = write_json_lines(tmp_path / "r.jsonl", [watch(type="play"), watch(type="pause")])
    assert check_recording(path, decoder).counts == {"watch": 1, "filtered": 1}
