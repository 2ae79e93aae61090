"""Features on the public data sets, through stock Feast, against an independent computation in pandas."""

import numpy as np
import pandas as pd
import pytest

from tests.deployment import run
from tests.helpers import NO_TRAINING, feast_features

pytestmark = pytest.mark.real_data

FILES = {
    "movielens": ("movielens-small/ratings.csv", "movielens-small/movies.csv"),
    "kuairand": ("kuairand/log_standard_4_25_to_5_08_pure.csv", "kuairand/video_features_basic_pure.csv"),
}


def read_tables(name, folder):
    """(watches, items), straight from the published files."""
    watches, items = (pd.read_csv(folder / path, dtype=str) for path in FILES[name])
    if name == "movielens":
        topics = items.genres.replace("(no genres listed)", None).str.split("|")
        return (
            pd.DataFrame(
                {
                    "user": watches.userId,
                    "item": watches.movieId,
                    "ms": watches.timestamp.astype(int) * 1000,
                    "s": np.nan,
                }
            ),
            pd.DataFrame({"item": items.movieId, "creator": items.director, "topics": topics, "duration": np.nan}),
        )
    seconds, durations = watches.play_time_ms.astype(float) / 1000, items.video_duration.astype(float) / 1000
    return (
        pd.DataFrame(
            {"user": watches.user_id, "item": watches.video_id, "ms": watches.time_ms.astype(int), "s": seconds}
        ),
        pd.DataFrame(
            {
                "item": items.video_id,
                "creator": items.author_id,
                "topics": items.tag.str.split(","),
                "duration": durations,
            }
        ),
    )


def expected_features(watches, items, recording):
    # The files leave the order of equal times open, so that alone is taken from the recording.
    order = pd.read_json(recording, lines=True, dtype=False, convert_dates=False, precise_float=True).query(
        "type == 'watch'"
    )
    order["ms"] = pd.to_datetime(order.timestamp, format="ISO8601").astype("int64") // 10**6
    order = order.reindex(columns=["user_id", "item_id", "ms", "watch_s"]).set_axis(["user", "item", "ms", "s"], axis=1)
    events = order.assign(s=order.s.round(3)).merge(watches.drop_duplicates(), validate="many_to_one")
    assert len(events) == len(watches)
    events = events.drop_duplicates(["user", "item", "ms"]).merge(items, how="left")

    duration = events.duration.where(events.duration > 0)
    events["consumed"] = events.s.isna() | (events.s >= duration.clip(upper=7).fillna(7))
    events["completion"] = (events.s / duration).clip(upper=1)
    events["gap"] = events.groupby("user").ms.diff() / 1000
    events["session"] = (events.gap > 1800).groupby(events.user).cumsum()
    events["is_current"] = events.session == events.groupby("user").session.transform("max")
    session, history = (events[events.is_current].groupby("user"), events[events.consumed].groupby("user").tail(200))
    by_topic = history.assign(share=1 / history.topics.str.len()).explode("topics").dropna(subset="topics")
    weights = by_topic.groupby(["user", "topics"]).share.sum()
    shares, creators = weights / weights.groupby("user").transform("sum"), history.groupby("user").creator
    zero_if_absent = pd.DataFrame(
        {
            "watch_count": session.consumed.sum(),
            "skip_count": session.size() - session.consumed.sum(),
            "watch_seconds": session.s.sum(),
            "distinct_topics": by_topic[by_topic.is_current].groupby("user").topics.nunique(),
            "distinct_creators": history[history.is_current].groupby("user").creator.nunique(),
            "duration_s": (session.ms.max() - session.ms.min()) / 1000,
            "last_event_ms": session.ms.max(),
            "score": (by_topic.groupby("user").topics.nunique() / history.groupby("user").item.nunique()).clip(upper=1),
            "lifetime_watches": events.groupby("user").consumed.sum(),
            "sample_size": history.groupby("user").size(),
            "topic_entropy": (-shares * np.log(shares)).groupby("user").sum(),
            "repeat_creator_ratio": 1 - creators.nunique() / creators.count(),
        }
    )
    first = session.head(1).set_index("user")
    return zero_if_absent.fillna(0).assign(completion_ratio=session.completion.mean(), gap_before_s=first.gap)


@pytest.mark.parametrize("name", FILES)
def test_features_equal_an_independent_computation(name, real_data, redis_server, tmp_path):
    watches, items = (real_data / path for path in FILES[name])
    run("import", "--preset", name, "--watches", watches, "--items", items, "-o", "events.jsonl", cwd=tmp_path)
    expected = expected_features(*read_tables(name, real_data), tmp_path / "events.jsonl")
    assert len(expected) == {"movielens": 610, "kuairand": 25_156}[name]
    for folder, store in {"sqlite": {}, "redis": {"store.url": redis_server.url}}.items():
        run("replay", "events.jsonl", "--data-dir", folder, "--strict", cwd=tmp_path, settings=NO_TRAINING | store)
        read = feast_features(tmp_path / folder / "feast", expected.index)
        found = pd.DataFrame.from_dict(
            {u: v["user_session"] | v["user_diversity"] for u, v in read.items()}, orient="index"
        )
        pd.testing.assert_frame_equal(
            found[expected.columns].astype(float), expected.astype(float), check_names=False, rtol=1e-13, atol=1e-8
        )
