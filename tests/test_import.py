import gzip
import json
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slatewise.check import check_recording
from slatewise.features.errors import SlatewiseError
from slatewise.importing import import_tables, sorting
from tests.file_commands import run, write_json_lines

WATCHES = """user_id,item_id,timestamp,watch_s
Zoë,i2,2024-02-13T11:30:05Z,1234.5
007,NA,2024-02-01T10:00:00Z,12.5
"""
EXPECTED = [
    {"type": "watch", "user_id": "007", "item_id": "NA", "timestamp": "2024-02-01T10:00:00Z", "watch_s": 12.5},
    {"type": "watch", "user_id": "Zoë", "item_id": "i2", "timestamp": "2024-02-13T11:30:05Z", "watch_s": 1234.5},
]
SEMICOLONS = WATCHES.replace(",", ";")


class Importer:
    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out.jsonl"

    def save(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def __call__(self, watches, items=None, **options):
        watches = self.save("w.csv", watches) if isinstance(watches, str | bytes) else watches
        items = self.save("i.csv", items) if isinstance(items, str) else items
        self.report = import_tables(watches, items, self.output, **options)
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def column(self, name, *cells, **options):
        """What the cells of one column become, in the order given."""
        fixed = {} if name.startswith("time") else {"timestamp": "1700000000"}
        rows = [";".join([str(user), "i", cell, *fixed.values()]) for user, cell in enumerate(cells)]
        watches = self("\n".join([";".join(["user_id", "item_id", name, *fixed]), *rows]), **options)
        field = "watch_s" if fixed else "timestamp"
        return [watch.get(field) for watch in sorted(watches, key=lambda watch: watch["user_id"])]


@pytest.fixture
def imported(tmp_path):
    return Importer(tmp_path)


SAVED_AS = {
    "clean": WATCHES,
    "crlf": WATCHES.replace("\n", "\r\n"),
    "cr": WATCHES.replace("\n", "\r"),
    **{name: WATCHES.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")},
    "tabs": WATCHES.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\u00a0234"),
    "thousands commas": WATCHES.replace("1234.5", '"1,234.5"'),
    "title rows": 'Watches, by user\nExported;"today\n\n' + WATCHES,
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": WATCHES.replace("\n", "\n\n,,,\n  \n"),
    "spaces": WATCHES.replace(",", " , "),
    "trailing separator": WATCHES.replace("\n", ",\n"),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in WATCHES.split()),
    "words": WATCHES.replace("user_id,item_id,timestamp,watch_s", "Viewer ID,videoId,WATCHED AT,Watch time (s)"),
    "date and time": WATCHES.replace("timestamp", "Date,Time").replace("T1", ",1"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_gives_the_same_however_it_was_saved(imported, name):
    assert imported(SAVED_AS[name]) == EXPECTED
    assert imported.report.bad_rows == 0


def test_other_formats_give_the_same(imported, tmp_path):
    records = [dict(watch) for watch in EXPECTED]
    for record in records:
        record["user"] = {"id": record.pop("user_id")}
    assert imported(write_json_lines(tmp_path / "w.jsonl", records)) == EXPECTED
    assert imported(imported.save("w.CSV.GZ", gzip.compress(WATCHES.encode()))) == EXPECTED
    for record in records:
        record["timestamp"] = datetime.fromisoformat(record["timestamp"])
        record["watch_s"] = Decimal(record["watch_s"])
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "w.parquet")
    assert imported(tmp_path / "w.parquet") == EXPECTED
    (tmp_path / "parts").mkdir()
    for number, record in enumerate(records):
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / "parts" / f"{number}.parquet")
    assert imported(tmp_path / "parts") == EXPECTED


def test_items_as_a_data_frame_saves_them(imported, tmp_path):
    columns = {"id": [1], "author": [7.0], "tags": [[3, 4]], "duration": [timedelta(minutes=2)], "name": [None]}
    pq.write_table(pa.table(columns), tmp_path / "i.parquet")
    item = imported(WATCHES, tmp_path / "i.parquet")[0]
    assert item == {"type": "item", "item_id": "1", "creator_id": "7", "topics": ["3", "4"], "duration_s": 120}


@pytest.mark.parametrize("column", ["timestamp", "time_ms"])
def test_row_order_and_time_spellings_leave_no_trace(imported, monkeypatch, column):
    generator = random.Random(1)
    rows = [(number % 3, number, 1_700_000_000 + generator.randrange(4)) for number in range(400)]

    def table(spell):
        return f"user_id,item_id,{column}\n" + "".join(f"{u},{i},{spell(t)}\n" for u, i, t in rows)

    def any_spelling(seconds):
        iso = datetime.fromtimestamp(seconds, UTC).isoformat()
        return generator.choice([seconds, f"{seconds}.0", seconds * 1000, seconds * 10**9, iso])

    clean = imported(table(lambda seconds: seconds * 1000))
    generator.shuffle(rows)
    monkeypatch.setattr(sorting, "RUN_BYTES", 5000)
    assert imported(table(any_spelling)) == clean
    assert [watch["timestamp"] for watch in clean] == sorted(watch["timestamp"] for watch in clean)
    ids = [watch["item_id"] for watch in clean]
    assert 0.4 < sum(map(str.__lt__, ids, ids[1:])) / len(ids) < 0.6


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["2024-02-01 15:30+05:30"], {}),
        (["2024/02/01 10:00"], {}),
        (["Feb 1, 2024 10:00 AM"], {}),
        (["2024-02-01 10:00:00 UTC"], {}),
        (["Thu Feb 01 2024 11:00:00 GMT+0100"], {}),
        (["01/02/2024 10:00", "13/02/2024 10:00"], {}),
        (["2/1/24 10:00", "2/13/24 10:00"], {}),
        (["01.02.2024 10:00"], {"date_order": "dmy"}),
        (["2024-02-01 11:00"], {"timezone": "Europe/Berlin"}),
        (["45323,416666667"], {"date_format": "excel"}),
        (["2024020110"], {"date_format": "%Y%m%d%H"}),
        (["1.7067816e9"], {}),
    ],
)
def test_date_spellings(imported, cells, options):
    assert imported.column("timestamp", *cells, **options)[0] == "2024-02-01T10:00:00Z"


def test_small_numbers_take_the_unit_in_their_columns_name(imported):
    assert imported.column("time_ms", "5000") == ["1970-01-01T00:00:05Z"]
    assert "1970" in imported.report.warnings[0]


@pytest.mark.parametrize(
    ("name", "cells", "options", "seconds"),
    [
        ("watch_s", ["1.234", "0,5"], {}, [1234, 0.5]),
        ("watch_s", ["1.234", "0.5"], {}, [1.234, 0.5]),
        ("watch_s", ["1,234"], {"decimal": "comma"}, [1.234]),
        ("watch_s", ["0:01:30", "2 min", "n/a", "", "1e1"], {}, [90, 120, None, None, 10]),
        ("Minutes watched", ["2", "30 s"], {}, [120, 30]),
        ("watch_time", ["1500"], {"units": {"watch_s": "ms"}}, [1.5]),
        ("watched", ["1"], {}, [None]),
    ],
)
def test_number_spellings(imported, name, cells, options, seconds):
    assert imported.column(name, *cells, **options) == seconds


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("timestamp", ["01/02/2024"], "line 2: timestamp: '01/02/2024' .* --date-order dmy"),
        ("timestamp", ["01/02/2024", "13/02/2024", "02/13/2024"], "mixes both"),
        ("timestamp", ["45323"], "line 2: .*45323 .* --date-format excel"),
        ("timestamp", ["20240201"], "--date-format %Y%m%d"),
        ("timestamp", ["1.70678E+12"], "rounded by a spreadsheet"),
        ("watch_s", ["3", "1.234"], "line 3: watch_s: '1.234' .* --decimal point"),
    ],
)
def test_an_ambiguous_value_stops_the_import(imported, name, cells, message):
    with pytest.raises(SlatewiseError, match=message):
        imported.column(name, *cells)
    assert not imported.output.exists()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (",i,1700000000,1", "user_id is empty"),
        ("u,i,10:30,1", "'10:30' is not a date"),
        ("u,i,2024-02-01 10:00 CST,1", "is not a date"),
        ("u,i,2999-01-01,1", "in the future"),
        ("u,i,1700000000,#DIV/0!", "watch_s: '#DIV/0!' is not a number"),
        ("u,i,1700000000,-1", "watch_s: Input should be greater"),
        ("u,i,1700000000,12,5", "this row has 5"),
        ("u,i,17000", "this row has 3"),
        ('"u"x,i,1700000000,1', "cannot split"),
        ("user_id,item_id,timestamp,watch_s", "repeats the header"),
    ],
)
def test_a_bad_row_is_named_and_its_neighbours_are_kept(imported, tmp_path, row, cause):
    table = "Title\n" + WATCHES.replace("\n007", f"\n\n{row}\n007")
    assert imported(table, rejects=tmp_path / "rejects.jsonl") == EXPECTED
    reject = json.loads((tmp_path / "rejects.jsonl").read_text())
    assert (reject["line"], cause in reject["reason"]) == (5, True)
    with pytest.raises(SlatewiseError, match="line 5"):
        imported(table, strict=True)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("", {}, "is empty"),
        (WATCHES.split()[0], {}, "no usable rows"),
        (WATCHES.replace("Zoë", '"Zoë'), {}, "line 2: a quote is left open"),
        (WATCHES.replace("user_id", "who"), {}, "--map user_id=COLUMN, with one of: who, item_id"),
        ("user,video_id,track_id,time\n", {}, "--map watches.item_id=COLUMN, with one of: video_id, track_id$"),
        (WATCHES, {"columns": {"item_id": "nope"}}, "item_id=nope: there is no such column"),
        (WATCHES, {"columns": {"userid": "x"}}, "names no field"),
        (WATCHES, {"columns": {"title": "x"}}, "needs --items"),
        (WATCHES, {"units": {"timestamp": "days"}}, "must be one of: s, ms"),
        (WATCHES, {"preset": "other"}, "kuairand, movielens"),
        (WATCHES, {"timezone": "Nowhere"}, "--timezone"),
        (WATCHES, {"encoding": "ascii"}, "--encoding"),
        (WATCHES, {"encoding": "unheard-of"}, "--encoding"),
    ],
)
def test_what_stops_an_import_is_named(imported, table, options, message):
    with pytest.raises(SlatewiseError, match=message):
        imported(table, **options)


@pytest.mark.parametrize("name", ["timestamp", "watch_s"])
def test_every_row_is_written_or_counted_as_bad(imported, name):
    generator = random.Random(2)
    parts = [*"0129/-.,:+eTZ \u00b2\u0663", "2024", "13", "9" * 20, "9" * 400, "Feb", "PM", "min", "0001-01-01"]
    cells = ["".join(generator.choices(parts, k=generator.randint(1, 7))) for _ in range(2000)]
    written = imported.column(name, *cells, decimal="point", date_order="dmy")
    assert written
    assert len(written) + imported.report.bad_rows == len(cells)


def test_the_output_cannot_replace_a_table(imported):
    path = imported.save("w.csv", WATCHES)
    with pytest.raises(SlatewiseError, match="file of its own"):
        import_tables(path, None, path)


@pytest.mark.parametrize("topics", ["a|b", "a;b", '"a, b"', "\"['a', 'b']\""])
def test_items_come_first_with_the_last_row_of_each_and_no_total(imported, topics):
    items = f"ID,Channel,Genres,Length (min),lang\nNA,,,,\nNA,007,{topics},2,de\nTotal,,,2,\n"
    item, *watches = imported(WATCHES, items, columns={"attributes.language": "lang"})
    described = {"creator_id": "007", "topics": ["a", "b"], "duration_s": 120, "attributes": {"language": "de"}}
    assert (item, watches) == ({"type": "item", "item_id": "NA", **described}, EXPECTED)
    assert imported.report.bad_rows == 1
    assert [warning.split()[-1] for warning in imported.report.warnings] == ["'NA'", "'i2'"]


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        (WATCHES.replace("1234.5", "123450"), "--unit watch_s"),
        (WATCHES.replace("007", "7.0"), "rewritten as decimals"),
        (WATCHES.replace("12.5", ""), "count as consumed"),
        (WATCHES.encode("cp1252"), "--encoding"),
    ],
)
def test_what_looks_wrong_is_warned_of(imported, table, warning):
    imported(table)
    assert warning in "".join(imported.report.warnings)


def test_the_kuairand_preset(imported):
    watches = "user_id,video_id,date,time_ms,play_time_ms,duration_ms\n1,2,20230101,1672531200000,1500,9\n"
    item, watch = imported(watches, 'video_id,author_id,video_duration,tag\n2,3,8000.0,"4,5"\n', preset="kuairand")
    assert item == {"type": "item", "item_id": "2", "creator_id": "3", "topics": ["4", "5"], "duration_s": 8}
    assert (watch["timestamp"], watch["watch_s"], watch["utc_offset_minutes"]) == ("2023-01-01T00:00:00Z", 1.5, 480)


def test_the_movielens_preset_with_no_director_column(imported):
    movies = 'movieId,title,genres\n2,"One, The",(no genres listed)\n'
    assert imported("userId,movieId,rating,timestamp\n1,2,0.5,946684800\n", movies, preset="movielens") == [
        {"type": "item", "item_id": "2", "title": "One, The"},
        {"type": "watch", "user_id": "1", "item_id": "2", "timestamp": "2000-01-01T00:00:00Z"},
    ]


def test_the_command_says_what_it_understood_and_left_out(imported):
    rows = "who,clip,at,n,kind,\x1b[31m\n1,2,1700000000,90,play,\n1,3,1700000000,x,,\n1,4,soon,1,play,\n"
    flags = "--map user_id=who --map item_id=clip --map timestamp=at --map watch_s=n --unit watch_s=min"
    arguments = ["--watches", imported.save("w.csv", rows), "-o", imported.output, "--only", "kind=play"]
    result = run("import", *arguments, *flags.split())
    assert result.exit_code == 0
    assert json.loads(imported.output.read_text())["watch_s"] == 5400
    assert "watch_s     <- n, in min" in result.stdout
    assert "passed over 1 rows" in result.stdout
    assert "\x1b" not in result.stdout
    assert "line 4: at: 'soon' is not a date" in result.stderr


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("preset", "watches", "items", "counts"),
    [
        ("kuairand", "kuairand/log_*.csv", "kuairand/video_*.csv", (7583, 228_329)),
        ("movielens", "movielens-small/ratings.csv", "movielens-small/movies.csv", (9742, 100_836)),
    ],
)
def test_every_row_of_the_public_data_sets_is_imported(real_data, tmp_path, preset, watches, items, counts):
    output = tmp_path / "out.jsonl"
    report = import_tables(next(real_data.glob(watches)), next(real_data.glob(items)), output, preset=preset)
    checked = check_recording(output)
    assert (checked.counts["item"], checked.counts["watch"]) == counts
    assert (report.bad_rows, report.warnings) == (0, [])
    assert not checked.findings.keys() & {"invalid", "order", "unknown_item", "units"}
