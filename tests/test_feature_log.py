"""The feature log's Parquet parts."""

import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slatewise.features.errors import SlatewiseError
from slatewise.features.log_rows import from_packet, to_packets
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_feature_log, make_memory_store
from tests.helpers import T0, catalog, forget, request, watch
from tests.pipelines import InMemory


def rows(*events, **settings):
    return InMemory(settings).feed([*catalog(), *events]).logs[0]


@pytest.fixture
def log(tmp_path):
    settings = make_settings({"feature_log.url": str(tmp_path), "feature_log.retention": "1 day"})
    return make_feature_log(settings, make_memory_store(settings))


def on_disk(folder):
    """(user, seconds from T0) of every row, as any Parquet reader would find them."""
    tables = [pq.read_table(path, columns=["user_id", "time_ms"]) for path in folder.glob("*.parquet")]
    return sorted((row["user_id"], row["time_ms"] // 1000 - T0) for table in tables for row in table.to_pylist())


def test_a_redelivery_adds_no_duplicates(log, tmp_path):
    events = [
        watch("u", "i1", 0),
        request("u", 1),
        *(watch("u", "i2", 2, playback_id="p", watch_s=s) for s in (1, 9)),
        watch("v", "i1", 0),
    ]
    assert log.append(rows(*events[:3])) == 3
    assert log.append(pa.concat_tables([rows(*events)] * 2)) == 2
    assert on_disk(tmp_path) == [("u", 0), ("u", 1), ("u", 2), ("u", 2), ("v", 0)]
    assert log.ledger().watches == 3


def test_small_parts_are_merged_even_across_a_crash_or_a_change_of_families(log, tmp_path, monkeypatch):
    for at in range(8):
        log.append(rows(watch("u", "i1", at), **({"intents.custom": ["language"]} if at % 2 else {})))
    with monkeypatch.context() as patch:
        patch.setattr(log.folder, "remove", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            log.tidy()
    log.tidy()
    assert len(list(tmp_path.glob("part-*"))) == 1
    assert on_disk(tmp_path) == [("u", at) for at in range(8)]


def test_rows_go_after_their_retention(log, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now - 90_000)  # noqa: B008
        log.append(rows(watch("old", "i1")))
    log.append(rows(watch("new", "i1")))
    log.tidy()
    assert on_disk(tmp_path) == [("new", 0)]


def test_forget_erases_logged_rows_and_a_redelivery_does_not_bring_them_back(log, tmp_path):
    events = [watch("u", "i1", 0), watch("v", "i1", 0), watch("u", "i2", 5), forget("u", 10), watch("u", "i3", 20)]
    log.append(rows(*events[:2]))
    for _ in range(2):
        log.append(rows(*events))
        assert on_disk(tmp_path) == [("u", 20), ("v", 0)]


def test_a_training_window_is_the_newest_rows(log):
    for first in (20, 0, 10):
        log.append(rows(*(watch(at, "i1", at, watch_s=at % 2 * 99) for at in range(first, first + 10))))
    assert [ms // 1000 - T0 for ms in log.newest(12, ["time_ms"])["time_ms"].to_pylist()] == list(range(18, 30))
    assert [ms // 1000 - T0 for ms in log.newest(2, [], only_consumed=True)["time_ms"].to_pylist()] == [27, 29]


def test_packets_fit_a_kafka_record_and_carry_their_format():
    table = rows(*(watch(f"{n:💥>256}", "i1", n) for n in range(3000)), **{"slates.on_watch": False})
    packets = list(to_packets(table))
    assert len(packets) > 1
    assert max(map(len, packets)) < 900_000
    assert pa.concat_tables(map(from_packet, packets)) == table
    with pytest.raises(SlatewiseError, match="upgrade"):
        from_packet(next(to_packets(table.slice(0, 1).replace_schema_metadata({"slatewise_format": "2"}))))
