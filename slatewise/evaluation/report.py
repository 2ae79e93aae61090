"""Every figure of an evaluation. This is also the form of `--json`, where an undefined figure is null."""

from pydantic import BaseModel

from slatewise.evaluation.statistics import Estimate


class Row(BaseModel):
    """One method. Changes are relative, and paired with the reference of the table that the row is in."""

    name: str
    setting: float | None
    ndcg: Estimate
    ild: Estimate
    topics_missed: Estimate
    coverage: float
    ndcg_change: Estimate
    ild_change: Estimate
    topics_missed_change: Estimate


class Table(BaseModel):
    title: str
    reference: str
    users: int
    slates: int
    rows: list[Row]


class Lead(BaseModel):
    """Our nDCG against the better of MMR and DPP, each interpolated along its frontier to our ILD."""

    rival: str
    rival_ndcg: float
    gain: Estimate
    within_frontier: bool
    """False if our ILD is past that frontier's end, whose last point then stands in."""


class FamilyQuality(BaseModel):
    family: str
    examples: int
    auc: float
    calibration_error: float
    mean_ratio: float
    """The mean prediction over the mean label."""
    log_loss: float
    counts_log_loss: float
    calibration: list[tuple[float, float]]


class VariantResult(BaseModel):
    """Differences are absolute, from `control`, or else from the first variant by name."""

    name: str
    users: int
    measures: dict[str, Estimate]
    differences: dict[str, Estimate]


class ShownItem(BaseModel):
    item_id: str
    title: str
    topics: list[str]
    was_watched: bool = False
    """Among the user's next watches."""


class Example(BaseModel):
    user_id: str
    recent: list[ShownItem]
    before: list[ShownItem]
    after: list[ShownItem]


class Report(BaseModel):
    format: int = 1
    recording: str
    events: int
    dead_letters: int
    candidates: str
    """`recording` or `EASE`."""
    models_promoted: int
    skewness: float | None
    gamma: float
    recommended_gamma: float
    """The most diverse gamma that lost no nDCG on the validation slice."""
    validation: Table
    comparison: Table
    lead: Lead | None
    frontiers: Table
    ablation: Table
    by_diversity: list[Table]
    sources: list[Table]
    families: list[FamilyQuality]
    variants: list[VariantResult]
    examples: list[Example]
    notes: list[str]
