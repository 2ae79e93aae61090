"""The measures, the evaluation, and its page in a real browser."""

import json
import os
import random
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from slatewise import SlatewiseError
from slatewise.evaluation import evaluate
from slatewise.evaluation.experiments import Outcomes
from slatewise.evaluation.page import render_page
from slatewise.evaluation.run import Evaluation, evaluation_settings
from slatewise.evaluation.statistics import Estimate, resampled_means, user_means
from slatewise.evaluation.wording import ours_row
from slatewise.models import metrics
from slatewise.models.slate_config import Experiment
from slatewise.settings import make_settings
from slatewise.simulator import Simulator, write_recording
from slatewise.workers.assembly import make_memory_store
from tests.helpers import NO_TRAINING, catalog, watch
from tests.pipelines import InMemory
from tests.servers import missing

HOSTILE = '</bdi><img src=x onerror="document.title=1"><script>document.title=1</script>'
VARIANTS = {"experiment.variants": {"control": {"gamma": 0}, "diverse": {}}}


def test_the_measures_on_cases_worked_by_hand():
    assert metrics.ndcg(np.array([[False, True, False], [True, True, False]]), np.array([1, 2])) == pytest.approx(
        [1 / np.log2(3), 1]
    )
    vectors = np.array(
        [[[1, 0], [1, 0], [0, 1], [0, 0]], [[1, 0], [0.5, 0.5], [0, 0], [0, 0]], [[1, 0], [0, 0], [0, 0], [0, 0]]]
    )
    assert metrics.intra_list_distance(vectors) == pytest.approx([2 / 3, 1 - 0.5**0.5, np.nan], nan_ok=True)
    assert metrics.auc(np.array([0.1, 0.5, 0.5, 0.9]), np.array([0, 0, 1, 1])) == 3.5 / 4
    assert metrics.calibration_error(np.full(20, 0.7), np.arange(20) % 2) == pytest.approx(0.2)


def test_intervals_count_each_user_once_and_cover_the_truth():
    assert user_means(np.array([5, 5, 5, 9]), np.array([[1.0], [1], [np.nan], [0]])).tolist() == [[1], [0]]
    estimates = map(Estimate.of, resampled_means(np.random.default_rng(0).normal(size=(200, 400))).T)
    assert 0.91 < np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) < 0.98


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    simulator = Simulator(seed=8, users=250)
    items = [
        entry | {"title": HOSTILE, "topics": [HOSTILE if t == "jazz" else t for t in entry["topics"]]}
        for entry in simulator.items
    ]
    events = [event | {"user_id": event["user_id"] + HOSTILE} for event in simulator.run(days=7)]
    recording = write_recording(tmp_path_factory.mktemp("evaluated") / "<b>events.jsonl", items + events)
    return evaluate(recording, make_settings(VARIANTS), samples=2500)


def test_on_the_simulator_our_pages_beat_the_ranker_mmr_and_dpp(report):
    ours = ours_row(report)
    assert (report.candidates, report.models_promoted > 1) == ("recording", True)
    assert min(ours.ndcg_change.value, ours.ild_change.low, -ours.topics_missed_change.high, report.lead.gain.low) > 0
    assert {row.name for row in report.comparison.rows} >= {
        "Ranker's order",
        "MMR",
        "DPP",
        "Single family: exploration",
    }
    exploration = report.families[0]
    assert (exploration.auc > 0.7, exploration.log_loss < exploration.counts_log_loss) == (True, True)
    sources = {row.name: row.ndcg.value for row in report.sources[0].rows}
    assert sources["Built-in slates"] > max(sources["Recent popularity"], sources["Catalogue alone"])
    assert json.loads(report.model_dump_json())["recommended_gamma"] in [row.setting for row in report.validation.rows]


def test_an_evaluation_never_looks_ahead_and_sorts_its_input(tmp_path):
    simulator = Simulator(seed=9, users=120, items=400)
    events = simulator.run(days=6, requests=False)
    cut = len(events) * 9 // 10
    other_future = [event | {"item_id": "v1"} for event in events[cut:]]

    def slates(name, messages):
        settings = evaluation_settings(make_settings({"training.min_examples": 500}), tmp_path / name)
        evaluation = Evaluation(
            write_recording(tmp_path / f"{name}.jsonl", messages), settings, make_memory_store(settings), 10**6, False
        )
        assert evaluation.run().candidates == "EASE"
        return np.stack([evaluation.seen.test.slates.joined(method) for method in list(evaluation.seen.test.slates)])

    real, changed = (
        slates("real", simulator.items + events),
        slates("changed", simulator.items + events[:cut] + other_future),
    )
    before_the_cut = sum(event["watch_s"] >= 7 for event in events[len(events) * 8 // 10 + 1 : cut])
    assert (real[:, :before_the_cut] == changed[:, :before_the_cut]).all()
    assert (real[:, -20:] != changed[:, -20:]).any()
    assert (
        slates("shuffled", random.Random(0).sample(simulator.items + events, len(simulator.items + events))) == real
    ).all()


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([*catalog(), watch("u", "i1")], "needs 100"),
        ([watch(n % 9, n, n) for n in range(200)], "--items"),
        ([*catalog(), *(watch(n, "i1", n) for n in range(200))], "nothing to judge"),
    ],
)
def test_a_recording_that_cannot_be_judged_says_why(tmp_path, messages, reason):
    with pytest.raises(SlatewiseError, match=reason):
        evaluate(write_recording(tmp_path / "r.jsonl", messages), make_settings(NO_TRAINING))


@pytest.mark.parametrize("boost", [1, 1.6], ids=["none", "planted"])
def test_variants_show_a_planted_effect_and_no_other(boost):
    run = InMemory(VARIANTS | {"slates.on_watch": False})
    experiment, simulator = (
        Experiment(run.settings.experiment, run.settings.slates),
        Simulator(seed=1, users=1500, items=200),
    )
    events = simulator.run(
        days=4, requests=False, visit_rate=lambda user: 0.4 * (boost if experiment.assign([user])[0] else 1)
    )
    outcomes = Outcomes(experiment)
    for result in run.feed(simulator.items + events).results:
        outcomes.note(result)
    control, diverse = outcomes.judge()
    assert (control.name, 500 < control.users < 750) == ("control", True)
    moved = {name for name, difference in diverse.differences.items() if not difference.low < 0 < difference.high}
    assert moved == ({"return_rate", "consumed_diversity"} if boost > 1 else set())


@pytest.fixture
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        missing("chromium or chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu")
    for flag in (
        "--headless",
        "--no-first-run",
        *(f"--disable-{name}" for name in quiet),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page_stands_alone_and_keeps_titles_as_text(report, browser, tmp_path):
    (page := tmp_path / "report.html").write_text(render_page(report), "utf-8")
    browser.set_window_size(500, 900)
    browser.get(page.as_uri())
    assert browser.title == "Slatewise: <b>events.jsonl"
    assert browser.find_elements(By.CSS_SELECTOR, "script, img, b, [src], a") == []
    assert browser.find_element(By.CSS_SELECTOR, ".example li bdi").text == HOSTILE
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []
    assert len(browser.find_elements(By.CSS_SELECTOR, "#frontier polyline")) == 5
    assert len(browser.find_elements(By.CSS_SELECTOR, "#calibration svg")) == len(report.families)
    assert "diverse" in browser.find_element(By.XPATH, "//h2[.='Experiment variants']/following::table").text
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
