"""A report as files: JSON, and one HTML page that needs nothing else."""

import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined

from slatewise.evaluation import wording
from slatewise.evaluation.methods import OURS, RANKER
from slatewise.evaluation.report import Report
from slatewise.terminal import say
from slatewise.workers.recordings import write_lines


class Series(NamedTuple):
    name: str
    points: list[tuple[float, float, str]]  # x, y, and a tooltip


class Axis(NamedTuple):
    label: str
    ticks: list[float]

    @classmethod
    def around(cls, label: str, values: Sequence[float], wanted_ticks: int) -> "Axis":
        low, high = min(values), max(values)
        rough = max(high - low, 1e-3) / wanted_ticks
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= rough)
        return cls(label, [round(n * step, 9) for n in range(math.floor(low / step), math.floor(high / step) + 2)])

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: list[Series]
    marks: list[Series]


def _frontier_chart(report: Report) -> Chart | None:
    rows = [row for row in report.frontiers.rows if math.isfinite(row.ild.value)]
    points = [(row.ild.value, row.ndcg.value, wording.label(row)) for row in rows]
    if len(points) < 2:
        return None
    lines: dict[str, Series] = {}
    for row, point in zip(rows, points, strict=True):
        if row.setting is not None:
            lines.setdefault(row.name, Series(row.name, [points[0]])).points.append(point)
    xs, ys, _ = zip(*points, strict=True)
    return Chart(
        "Accuracy against diversity",
        Axis.around("ILD: how much a slate's items differ", xs, 7),
        Axis.around("nDCG@10: how well it foretells the next watches", ys, 5),
        sorted(lines.values(), key=lambda line: line.name != OURS),
        [Series(RANKER, points[:1]), Series(f"Your settings (gamma {report.gamma:g})", points[1:2])],
    )


def _calibration_charts(report: Report) -> list[Chart]:
    charts = []
    for quality in report.families:
        axis = Axis.around("predicted", [value for pair in quality.calibration for value in pair], 3)
        points = [(x, y, f"predicted {x:.3f}, seen {y:.3f}") for x, y in quality.calibration]
        charts.append(Chart(quality.family, axis, axis._replace(label="seen"), [Series(quality.family, points)], []))
    return charts


def render_page(report: Report) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        report=report, words=wording, frontier=_frontier_chart(report), calibrations=_calibration_charts(report)
    )


def _render_json(report: Report) -> str:
    return report.model_dump_json(indent=1)


def write_report(report: Report, json: Path | None, html: Path | None) -> None:
    for path, render in ((json, _render_json), (html, render_page)):
        if path:
            with write_lines(path) as file:
                file.write(render(report).encode() + b"\n")
            say(f"Wrote {path}")
