"""A report in the terminal."""

from slatewise.evaluation import wording
from slatewise.evaluation.report import Report
from slatewise.terminal import say, show_table


def show_report(report: Report, *, in_full: bool = True) -> None:
    details = [report.ablation, *report.by_diversity, *report.sources] if in_full else []
    grids = [
        *map(wording.table_grid, [report.comparison, *details]),
        wording.families_grid(report),
        wording.variants_grid(report),
    ]
    for grid in grids:
        if grid.rows:
            show_table(*grid)
            say()
    say("\n".join(wording.summary(report)))
