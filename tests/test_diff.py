import pytest

from slatewise.diff import diff_slates
from tests.file_commands import run, write_json_lines


def slate(user_id, slate_id, item_ids, diversity_score=0.5):
    fixed = {"type": "slate", "timestamp": 1, "sequence": 0, "trigger": "watch", "source": "catalog"}
    own = {"user_id": user_id, "slate_id": slate_id, "item_ids": list(item_ids)}
    return fixed | own | {"model_version": "none", "priors": {}, "diversity_score": diversity_score}


@pytest.fixture
def pair(tmp_path):
    a = [slate("u", "1", "ab"), slate("v", "1", "ab"), slate("w", "1", "ab"), slate("x", "1", "", 0.9)]
    b = [slate("u", "1", "ab"), slate("v", "1", "ba"), slate("w", "1", "ac")]
    return write_json_lines(tmp_path / "a.jsonl", a), write_json_lines(tmp_path / "b.jsonl", b)


def test_shares_count_a_missing_slate_as_no_overlap(pair):
    result = diff_slates(*pair)
    assert (result.identical, result.overlap) == (0.25, 0.625)
    assert (result.a.only_here, result.b.only_here) == ([("x", "1")], [])
    assert (result.a.distinct_items, result.b.distinct_items) == (2, 3)
    assert result.a.mean_diversity_score == pytest.approx(0.6)
    assert [user.user_id for user in result.most_changed] == ["x", "w", "v"]


def test_line_order_and_redeliveries_make_no_difference(tmp_path):
    first, empty = slate("u", "1", "ab"), slate("u", "2", "")
    a = write_json_lines(tmp_path / "a.jsonl", [first, empty])
    b = write_json_lines(tmp_path / "b.jsonl", [empty, first, slate("u", "1", "xy")])
    result = run("diff", a, b)
    assert (result.exit_code, "The slates are the same" in result.stdout) == (0, True)


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--min-overlap", 0.625], 0), (["--min-overlap", 0.7], 1)])
def test_exit_status(pair, flags, status):
    result = run("diff", *pair, *flags)
    assert (result.exit_code, "Mean overlap: 62.50%" in result.stdout) == (status, True)


def test_unreadable_input_exits_2(pair, tmp_path):
    broken = write_json_lines(tmp_path / "c.jsonl", [slate("u", "1", "a"), {"type": "watch"}])
    result = run("diff", pair[0], broken)
    assert (result.exit_code, "line 2 is not a slate" in result.stderr) == (2, True)
    assert run("diff", pair[0], tmp_path / "absent").exit_code == 2
    assert run("diff", *pair, "--items", broken).exit_code == 2


def test_diversity_by_topics(pair, tmp_path):
    items = [{"type": "item", "item_id": name, "topics": [topic]} for name, topic in zip("abc", "sst", strict=True)]
    result = diff_slates(*pair, write_json_lines(tmp_path / "items.jsonl", items))
    assert (result.a.ild, result.b.ild) == pytest.approx((0, 1 / 3))
    result = diff_slates(*pair, write_json_lines(tmp_path / "items.jsonl", items[::2]))
    assert (result.a.ild, result.b.ild) == (None, 1)
