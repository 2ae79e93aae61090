"""A report's figures as text, the same in the terminal and on the page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from slatewise.evaluation.experiments import MEASURES
from slatewise.evaluation.methods import OURS, PAPER
from slatewise.evaluation.report import Report, Row, Table
from slatewise.evaluation.statistics import Estimate


class Grid(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def number(value: float, form: str = ".3f") -> str:
    return format(value, form) if math.isfinite(value) else "n/a"


def interval(estimate: Estimate, form: str = "+.1%") -> str:
    bounds = f" ({number(estimate.low, form)} to {number(estimate.high, form)})" if math.isfinite(estimate.low) else ""
    return number(estimate.value, form) + bounds


def label(row: Row) -> str:
    knob = "gamma" if row.name.startswith((OURS, PAPER)) else "diversity"
    return row.name if row.setting is None else f"{row.name} ({knob} {row.setting:g})"


def table_grid(table: Table) -> Grid:
    rows = [
        (
            label(row),
            number(row.ndcg.value, ".4f"),
            interval(row.ndcg_change) if place else "",
            number(row.ild.value),
            number(row.ild_change.value, "+.1%") if place else "",
            number(row.topics_missed.value, ".1%"),
            number(row.topics_missed_change.value, "+.0%") if place else "",
            number(row.coverage, ".1%"),
        )
        for place, row in enumerate(table.rows)
    ]
    header = ("", "nDCG@10", "change (95% interval)", "ILD", "change", "topics missed", "change", "coverage")
    return Grid(f"{table.title}: {table.slates:,} slates of {table.users:,} users", header, rows)


def families_grid(report: Report) -> Grid:
    rows = [
        (
            q.family,
            f"{q.examples:,}",
            *map(number, (q.auc, q.calibration_error, q.mean_ratio, q.log_loss, q.counts_log_loss)),
        )
        for q in report.families
    ]
    header = ("family", "examples", "AUC", "calibration error", "predicted / seen", "log loss", "of counts")
    return Grid("The priors, against the next watch", header, rows)


def variants_grid(report: Report) -> Grid:
    rows = []
    for place, variant in enumerate(report.variants):
        rows.append(
            (variant.name, f"{variant.users:,}", *(interval(variant.measures[name], ".3f") for name in MEASURES))
        )
        if place:
            differences = (interval(variant.differences[name], "+.3f") for name in MEASURES)
            rows.append((f"  less {report.variants[0].name}", "", *differences))
    return Grid("Experiment variants", ("variant", "users", *(name.replace("_", " ") for name in MEASURES)), rows)


def ours_row(report: Report) -> Row:
    return next(row for row in report.comparison.rows if row.name == OURS and row.setting is None)


def summary(report: Report) -> list[str]:
    ours, ranker = (
        ours_row(report),
        "the recording's own candidates" if report.candidates == "recording" else "candidates from EASE",
    )
    lines = [
        f"{report.events:,} events, {ranker}, {report.models_promoted} intent models promoted, "
        f"{report.dead_letters:,} bad records.",
        f"Against the ranker's order, at gamma {report.gamma:g}: nDCG@10 {interval(ours.ndcg_change)}, "
        f"ILD {interval(ours.ild_change)}, wanted topics missed {interval(ours.topics_missed_change)}.",
    ]
    if lead := report.lead:
        where = "at the same ILD" if lead.within_frontier else "at its most diverse, which is less diverse than ours"
        lines.append(f"Against {lead.rival}, the better of MMR and DPP, {where}: nDCG@10 {interval(lead.gain)}.")
    lines.append(
        f"Recommended slates.gamma: {report.recommended_gamma:g}, "
        "the most diverse that lost no nDCG on the validation slice."
    )
    return lines + report.notes
