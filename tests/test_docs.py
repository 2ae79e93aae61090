"""The manual, held to the code."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from slatewise.features import messages
from slatewise.simulator import Simulator
from slatewise.workers import metrics
from tests import settings_page
from tests.deployment import variables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == settings_page.page(), "run `make docs`"


def test_every_message_field_and_metric_is_described():
    models = (messages.Item, messages.Watch, messages.Request, messages.Forget, messages.Slate, messages.Placement)
    page = (ROOT / "docs" / "messages.md").read_text()
    assert [name for model in models for name in model.model_fields if f"`{name}`" not in page] == []
    names = re.findall(r'"(slatewise_\w+)"', Path(metrics.__file__).read_text())
    assert [name for name in names if f"`{name}`" not in (ROOT / "docs" / "operations.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_python_runs():
    for code in blocks("README.md", "python"):
        exec(code, {})


@pytest.mark.broker
def test_the_readmes_commands_lead_from_a_csv_to_slates_on_kafka(mock_cluster, tmp_path):
    simulator = Simulator(seed=3, users=80, items=300)
    with (tmp_path / "watches.csv").open("w") as file:
        rows = [
            (e["user_id"], e["item_id"], e["timestamp"], e["watch_s"]) for e in simulator.run(days=5, requests=False)
        ]
        csv.writer(file).writerows([("User ID", "Video ID", "timestamp", "watch_seconds"), *rows])
    with (tmp_path / "items.csv").open("w") as file:
        rows = [(i["item_id"], i["creator_id"], "|".join(i["topics"]), i["title"]) for i in simulator.items]
        csv.writer(file).writerows([("id", "channel", "tags", "title"), *rows])
    commands = [block for block in blocks("README.md", "sh") if block.startswith("slatewise")]
    assert [len(block.splitlines()) for block in commands] == [3, 3]

    script = "set -e\ntrap 'kill $!; wait' EXIT\n" + "".join(commands).replace("localhost:9092", mock_cluster.address)
    environment = variables({})
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Accuracy against diversity" in (tmp_path / "report.html").read_text()
    assert len(json.loads(done.stdout.splitlines()[-1])["item_ids"]) == 10
