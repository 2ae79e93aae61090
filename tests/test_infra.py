"""The deployment files, as far as they can be tried with no Docker engine."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from prometheus_client.metrics import MetricWrapperBase

from slatewise.workers import metrics
from tests.deployment import Service, variables
from tests.helpers import feast_features
from tests.servers import RedisServer, missing

ROOT = Path(__file__).parents[1]
INFRA = ROOT / "infra"
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
_SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}


def read_yaml(path):
    return yaml.safe_load((INFRA / path).read_text())


def queries():
    """The text of each alert rule and each curve of the dashboard, with its templates."""
    rules = [rule for group in read_yaml("prometheus/alerts.yml")["groups"] for rule in group["rules"]]
    panels = json.loads((INFRA / "grafana/dashboards/slatewise.json").read_text())["panels"]
    curves = [f"{curve['expr']} {curve['legendFormat']}" for panel in panels for curve in panel["targets"]]
    return [f"{rule['expr']} {rule['annotations']['summary']}" for rule in rules] + curves


def test_rules_and_dashboard_name_only_real_metrics_and_labels_and_miss_none():
    defined = [metric for metric in vars(metrics).values() if isinstance(metric, MetricWrapperBase)]
    series = {metric._name + suffix: metric for metric in defined for suffix in _SUFFIXES[metric._type]}
    jobs = {scrape["job_name"] for scrape in read_yaml("prometheus/prometheus.yml")["scrape_configs"]}
    used = set()
    for query in queries():
        names = set(re.findall(r"slatewise_\w+", query))
        assert names <= series.keys(), query
        labels = {"job", "instance", "le", *(label for name in names for label in series[name]._labelnames)}
        mentions = re.findall(r'by \((.*?)\)|(\w+)="|\{\{ ?(?:\$labels\.)?(\w+)', query)
        assert {label for groups in mentions for label in "".join(groups).split(", ")} <= labels, query
        assert set(re.findall(r'job="(.*?)"', query)) <= jobs
        used |= {series[name] for name in names}
    assert used == set(defined)


def test_prometheus_scrapes_the_port_that_the_services_serve():
    for scrape in read_yaml("prometheus/prometheus.yml")["scrape_configs"]:
        (target,) = scrape["dns_sd_configs"]
        service, port = SERVICES[target["names"][0]], str(target["port"])
        assert service["environment"]["SLATEWISE_HTTP__PORT"] == port
        assert f":{port}/health/ready" in service["healthcheck"]["test"][-1]


def test_compose_accepts_the_file_and_publishes_only_on_loopback():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"], capture_output=True).returncode:
        missing("Docker Compose")
    done = subprocess.run([*compose, "config", "--format", "json"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]

    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert not {"ports", "container_name"} & services["worker"].keys()  # either would stop it from scaling
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")


@pytest.mark.broker
def test_the_same_commands_and_variables_work_as_plain_processes(on_mock, tmp_path):
    def command(service):
        program, *arguments = SERVICES[service]["command"]
        demo = {"DEMO_DAYS": "0.2", "DEMO_SPEED": "100000"}
        filled = [re.sub(r"\$\{(\w+):-.*?\}", lambda found: demo[found[1]], word) for word in arguments]
        return [str(Path(sys.executable).with_name(program)), *filled]

    def settings(service):
        """The service's own, but for where things are."""
        given = SERVICES[service]["environment"].items()
        dotted = {name.removeprefix("SLATEWISE_").replace("__", ".").lower(): value for name, value in given}
        del dotted["http.port"]
        here = {"data_dir": on_mock.data_dir, "kafka.bootstrap_servers": on_mock.address}
        here |= {"store.url": redis.url, "http.host": "127.0.0.1"}
        assert here.keys() <= dotted.keys()
        return dotted | here

    def run(service):
        done = subprocess.run(
            command(service), cwd=ROOT, env=variables(settings(service)), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(service):
        on_mock.services.append(Service(command(service)[1:], tmp_path, settings(service)))
        return on_mock.services[-1].wait_ready()

    with ExitStack() as cleanup:
        redis = RedisServer(tmp_path / "redis", *SERVICES["redis"]["command"][1:])
        cleanup.callback(redis.kill)
        run("topics")
        worker = start("worker")
        health_check = SERVICES["worker"]["healthcheck"]["test"][-1].replace("8080", str(worker.port))
        subprocess.run([sys.executable, "-c", health_check], check=True)
        events = int(re.search(r"(\d+) events", run("demo"))[1])
        worker.wait_until(lambda: worker.metric("slatewise_events_total") == events)
        trainer = start("trainer")
        trainer.wait_until(lambda: trainer.metric("slatewise_logged_rows_total") == events)
        assert worker.metric("slatewise_dead_letters_total") == 0
        for service in (worker, trainer):
            service.stop()
            assert {json.loads(line)["level"] for line in service.log.splitlines()} == {"INFO"}

        users = {slate["user_id"] for slate in on_mock.slates("slatewise.slates").values()}
        assert len(users) > 20
        assert feast_features(on_mock.data_dir / "feast", users).keys() == users
        assert redis.client.info("persistence")["aof_enabled"]
