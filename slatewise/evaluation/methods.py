"""The ways of ordering one list of candidates that an evaluation compares."""

from collections.abc import Sequence
from dataclasses import dataclass

from slatewise.models.slate_config import SlatesConfig

SIZE = 10
GAMMAS = (0.1, 0.25, 0.5, 1.0, 1.5, 2.5, 4.0, 8.0)
RANKER, OURS, PAPER = "Ranker's order", "Slatewise", "Single family"


@dataclass(frozen=True)
class Method:
    name: str
    #: Its gamma or trade-off, for a point on a frontier. None for the settings as they are.
    setting: float | None = None
    is_ablation: bool = False


@dataclass(frozen=True)
class Recipe:
    config: SlatesConfig
    uses_model: bool = True


def recipes(slates: SlatesConfig, families: Sequence[str], *, all_of_them: bool) -> dict[Method, Recipe]:
    """The ranker's order comes first. Choosing a gamma needs only that, and our own frontier."""
    ours = slates.model_copy(update={"size": SIZE, "pins": {}})
    plain = SlatesConfig(size=SIZE, scores=slates.scores, exclude_watched=slates.exclude_watched)

    def changed(base: SlatesConfig, **changes: object) -> Recipe:
        return Recipe(base.model_copy(update=changes))

    found = {Method(RANKER): changed(plain, gamma=0), Method(OURS): Recipe(ours)}
    found |= {Method(OURS, gamma): changed(ours, gamma=gamma) for gamma in GAMMAS}
    if not all_of_them:
        return found
    # The paper's form: one family at a time, raw priors, and one gamma for everybody.
    paper = plain.model_copy(update={"divide_by": "nothing", "personal": 0})
    for family in ("exploration", "topic"):
        weights = dict.fromkeys(families, 0) | {family: 1}
        found |= {
            Method(f"{PAPER}: {family}", gamma): changed(paper, gamma=gamma, weights=weights) for gamma in GAMMAS[2::2]
        }
    for family in families:
        if ours.gamma_of(family):
            found[Method(f"without {family}", is_ablation=True)] = changed(ours, weights=ours.weights | {family: 0})
    return found | {
        Method("counts in place of the model", is_ablation=True): Recipe(ours, uses_model=False),
        Method("without the per-user factor", is_ablation=True): changed(ours, personal=0),
        Method("priors divided by mass", is_ablation=True): changed(ours, divide_by="mass"),
        Method("priors not divided", is_ablation=True): changed(ours, divide_by="nothing"),
    }
