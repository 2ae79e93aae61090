"""How good the slates are on a recording, beside the ranker's order, MMR and DPP. See docs/quality.md."""

from slatewise.evaluation.console import show_report
from slatewise.evaluation.page import write_report
from slatewise.evaluation.report import Report
from slatewise.evaluation.run import evaluate

__all__ = ["Report", "evaluate", "show_report", "write_report"]
