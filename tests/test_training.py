"""The feature log's examples, the intent model, its gate and its files."""

import hashlib
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy

import slatewise
from slatewise.features.intents import EXPLORATION
from slatewise.features.profile import FEATURES
from slatewise.models import intent_training
from slatewise.models.examples import example_columns, make_examples
from slatewise.models.files import RefusedModelError
from slatewise.models.loading import ModelLoader
from slatewise.settings import make_settings
from slatewise.simulator import Simulator
from slatewise.workers.assembly import make_feature_log, make_memory_store, make_model_files, make_model_loader
from slatewise.workers.replay import Replay
from tests.deployment import run
from tests.helpers import NO_TRAINING, catalog, request, watch
from tests.pipelines import InMemory, encode

FAMILIES = make_settings().intents.families


@pytest.fixture
def copied(trained, tmp_path):
    shutil.copytree(trained / "models", tmp_path / "models")
    return make_settings({"data_dir": tmp_path})


@pytest.fixture(scope="module")
def logged(trained):
    """(the log's table, the catalogue)"""
    settings = make_settings({"data_dir": trained})
    table = make_feature_log(settings, make_memory_store(settings)).newest(10**6, example_columns(FAMILIES))
    return table, InMemory().feed(Simulator(seed=0).items).engine.catalog


def examples_of(*events):
    table = InMemory().feed([*catalog(), *events]).logs[0]
    examples = make_examples(table, FAMILIES)
    return list(zip(examples.rows.tolist(), examples.explored.tolist(), strict=True)), examples


def test_a_row_is_labelled_by_the_next_consumed_watch_and_knows_nothing_of_it():
    pairs, examples = examples_of(
        watch("u", "i0", 0),
        watch("v", "i1", 1),
        watch("u", "i3", 5, watch_s=1),
        request("u", 9),
        watch("u", "i10", 500),
        watch("u", "i1", 600),
    )
    assert pairs == [(0, 0), (2, 0), (3, 0), (4, 1)]
    assert examples.features[:, FEATURES.index("idle_s")].tolist() == [0, 0, 4, 0]
    assert examples.features[:, FEATURES.index("lifetime_watches")].tolist() == [1, 1, 1, 2]


def test_a_watch_that_names_its_slate_labels_that_slate():
    pairs, _ = examples_of(
        watch("u", "i0", 0),
        request("u", 1, request_id="page"),
        watch("u", "i10", 2),
        watch("u", "i5", 3, slate_id="page"),
    )
    assert sorted(pairs) == [(0, 0), (1, 1), (2, 1)]


def test_the_logged_row_is_the_one_that_was_served(trained):
    simulator = Simulator(seed=0, users=20)
    served = InMemory({"models.url": str(trained / "models")}).feed(simulator.items + simulator.run(days=3))
    examples = make_examples(table := served.logs[0], FAMILIES)
    again = served.engine.serving.intent.heads(examples.features, examples.evidence)
    assert again.explore.tolist() == table["exploration"].to_numpy()[examples.rows].tolist()


def test_a_request_after_the_session_gap_sees_an_empty_session(trained):
    simulator = Simulator(seed=0)
    events = [*(watch("u", f"v{n}", n) for n in range(12)), request("u", 60), request("u", 5000)]
    served = InMemory({"models.url": str(trained / "models")}).feed(simulator.items + events)
    during, after = served.logs[0].to_pylist()[-2:]
    assert (during["watch_count"], after["watch_count"], after["distinct_topics"], after["gap_before_s"]) == (
        12,
        0,
        0,
        4989,
    )
    assert served.slates[-1]["priors"]["exploration"]["explore"] < served.slates[-2]["priors"]["exploration"]["explore"]


def test_the_model_finds_the_simulators_hidden_intents(trained):
    simulator = Simulator(seed=0, users=250)
    events = simulator.items + simulator.run(days=7, requests=False)
    features = slatewise.replay(
        events, {"models.url": str(trained / "models"), "slates.on_watch": False} | NO_TRAINING
    ).features
    viewers = [viewer for viewer in simulator.viewers if features[viewer.user_id]["user_diversity"]["sample_size"] > 15]
    explore = [features[viewer.user_id]["user_intents"]["exploration"] for viewer in viewers]
    assert np.corrcoef(explore, [viewer.explore_chance(3) for viewer in viewers])[0, 1] > 0.75


def test_the_manifest_serves_only_heads_that_beat_the_counts(copied):
    files = make_model_files(copied)
    for manifest in (files.manifest("intent", version) for version in files.versions("intent")):
        better = [family for family, m in manifest.metrics.items() if m["log_loss"] < m["counts_log_loss"]]
        assert manifest.details["served"] == better != []
        assert np.isfinite(manifest.skewness)


def test_a_head_that_is_not_served_gives_the_counts_prior(copied, logged):
    model, examples = (make_model_loader(copied).intent, make_examples(logged[0], FAMILIES).part(slice(-200, None)))
    details = model.manifest.details | {"served": ["topic"]}
    partial = type(model)(model.manifest.model_copy(update={"details": details}), model.tensors, FAMILIES)
    heads, counts = (partial.heads(examples.features, examples.evidence), intent_training.counts_heads(examples))
    assert heads.explore.tolist() == counts.explore.tolist()
    assert [(heads.mixtures[:, f] == counts.mixtures[:, f]).all() for f in (1, 2, 3)] == [True, True, False]


def test_with_labels_shuffled_auc_falls_to_chance(logged):
    table, items = logged
    explored = table["explored"].to_numpy().copy()
    explored[explored >= 0] = np.random.default_rng(0).permutation(explored[explored >= 0])
    shuffled = table.set_column(table.schema.get_field_index("explored"), "explored", pa.array(explored))
    real, chance = (
        intent_training.train_intent_model(t, items, None, len(t)).manifest.metrics[FAMILIES[EXPLORATION]]
        for t in (table, shuffled)
    )
    assert real["auc"] > 0.7
    assert chance["auc"] == pytest.approx(0.5, abs=0.04)


def test_a_worse_model_is_not_promoted(copied, logged, monkeypatch):
    monkeypatch.setattr(intent_training, "_LEARNING_RATE", 5.0)
    assert not intent_training.train_intent_model(*logged, make_model_loader(copied).intent, 3000).is_better


def rewrite(folder, version, change_tensors=None, change_manifest=None):
    """With a checksum to match, as a faulty trainer would leave it."""
    weights, manifest = (folder / f"{version}.safetensors", json.loads((folder / f"{version}.json").read_text()))
    tensors = {name: tensor.copy() for name, tensor in safetensors.numpy.load_file(weights).items()}
    (change_tensors or len)(tensors)
    (change_manifest or len)(manifest)
    safetensors.numpy.save_file(tensors, weights)
    manifest["sha256"] = hashlib.sha256(weights.read_bytes()).hexdigest()
    (folder / f"{version}.json").write_text(json.dumps(manifest))


def cut_short(folder, version):
    path = folder / f"{version}.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


DAMAGE = {
    "cut short": cut_short,
    "holds NaN": lambda f, v: rewrite(f, v, lambda t: next(x for x in t.values() if x.dtype.kind == "f").fill(np.nan)),
    "not a whole": lambda f, v: rewrite(f, v, lambda t: t.pop("item_keys")),
    "manifest is damaged": lambda f, v: (f / f"{v}.json").write_text("{"),
    "upgrade Slatewise": lambda f, v: rewrite(f, v, None, lambda m: m.update(format=2)),
    "other features": lambda f, v: rewrite(f, v, None, lambda m: m["details"]["inputs"].append("mood")),
}


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(k, r) for k in ("intent", "candidates") for r in DAMAGE if (k, r) != ("candidates", "other features")],
)
def test_a_damaged_model_is_refused_and_the_old_one_goes_on(copied, kind, reason):
    files = make_model_files(copied)
    serving = make_model_loader(copied)
    good = serving.version(kind)
    bad = files.publish(*files.read(kind, good)).version
    DAMAGE[reason](copied.data_dir / "models" / kind, bad)
    with pytest.raises(RefusedModelError, match=reason):
        serving.load(kind, bad)
    serving.update(kind)
    assert serving.version(kind) == make_model_loader(copied).version(kind) == good


def test_models_lists_pins_and_rolls_back(copied):
    def models(*arguments, status=0):
        return run("models", *arguments, cwd=copied.data_dir, settings={"data_dir": "."}, status=status).stdout

    versions, loader = (make_model_files(copied).versions("intent"), ModelLoader(make_model_files(copied), FAMILIES))

    def served():
        loader.update_all()
        return loader.version("intent")

    assert f"intent: serving {versions[-1]}" in models()
    models("rollback")
    assert served() == versions[-2]
    models("pin", "intent-999999-none", status=1)
    models("pin", "counts")
    assert served() == "counts"
    models("unpin")
    assert served() == versions[-1]


def test_old_versions_are_pruned_but_never_a_pinned_one(copied):
    files = make_model_files(make_settings(copied, {"models.keep": 2}))
    files.pin("intent", first := files.versions("intent")[0])
    newest = [files.publish(*files.read("intent", first)).version for _ in range(3)]
    assert files.versions("intent") == [first, *newest[1:]]


@pytest.mark.parametrize(("interval", "trainings"), [("1s", 2), ("30 days", 1)])
def test_a_replay_retrains_by_event_time_however_it_is_batched(tmp_path, interval, trainings):
    simulator = Simulator(seed=2, users=100)
    lines = encode(simulator.items + simulator.run(days=7, requests=False))

    def verdicts(batch):
        values = {
            "data_dir": tmp_path / str(batch),
            "training": {"interval": interval, "min_examples": 700, "candidates": {"enabled": False}},
        }
        settings = make_settings(values)
        with Replay(settings, store=make_memory_store(settings)) as replay:
            cuts = range(0, len(lines), batch)
            replay.play(
                "r",
                [(list(range(at + 1, at + 1 + len(lines[at : at + batch]))), lines[at : at + batch]) for at in cuts],
            )
        return replay.summary.trainings, replay.store.features()

    whole = verdicts(10**6)
    assert len(whole[0]) == trainings
    assert verdicts(97) == whole
    assert {views["user_intents"]["model_version"] for views in whole[1].values()} == {
        [t.version for t in whole[0] if t.version][-1]
    }


def test_built_in_slates_follow_the_newest_watches_and_show_new_items(trained):
    simulator = Simulator(seed=0)
    topic_of = {entry["item_id"]: entry["topics"][0] for entry in simulator.items}
    jazz, travel = ([name for name, topic in topic_of.items() if topic == wanted][:15] for wanted in ("jazz", "travel"))
    new = [{"type": "item", "item_id": f"new-{n}", "topics": ["jazz"]} for n in range(400)]
    watches = [watch("unseen", name, at) for at, name in enumerate(jazz + travel)]
    served = InMemory({"models.url": str(trained / "models"), "slates.gamma": 0}).feed(
        [*simulator.items, *new, *watches]
    )

    def count(slate, topic):
        return sum(topic_of.get(name) == topic for name in slate["item_ids"])

    assert {slate["source"] for slate in served.slates} == {"model"}
    assert count(served.slates[14], "jazz") >= 5 > count(served.slates[14], "travel")
    assert count(served.slates[-1], "travel") > count(served.slates[14], "travel")
    assert 3 <= sum(slate["item_ids"][-1].startswith("new-") for slate in served.slates) <= 22
