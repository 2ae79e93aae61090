"""What each variant's users did: how much they watched, whether they came back, and how broadly they watched."""

import numpy as np

from slatewise.evaluation.report import VariantResult
from slatewise.evaluation.statistics import Estimate, resampled_means
from slatewise.features.events import CONSUMED, FORGOTTEN, SKIPPED
from slatewise.models.slate_config import Experiment
from slatewise.workers.engine import Result

MEASURES = ("watch_rate", "return_rate", "consumed_diversity")
#: A user has come back once they are active this long after their first event.
_RETURN_S = 24 * 3600


class Outcomes:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._users: dict[str, tuple[float, float, float]] = {}

    def note(self, result: Result) -> None:
        if not self._experiment.names[0]:
            return
        events = np.flatnonzero(np.isin(result.moments.outcomes, (SKIPPED, CONSUMED, FORGOTTEN)))
        columns = ["lifetime_watches", "lifetime_skips", "age_s", "topic_entropy", "history_topics"]
        rows = result.moments.profiles.take(events)[columns].tolist()
        for user, (watches, skips, age_s, entropy, topics) in zip(
            result.batch.events["user"][events].tolist(), rows, strict=True
        ):
            user_id = result.batch.user_ids[user]
            if watches + skips:
                self._users[user_id] = (watches / (watches + skips), age_s >= _RETURN_S, entropy if topics else np.nan)
            else:
                self._users.pop(user_id, None)

    def judge(self) -> list[VariantResult]:
        if not self._users:
            return []
        values, variants = (np.array(list(self._users.values())), np.array(self._experiment.assign(list(self._users))))
        names = [str(name) for name in self._experiment.names]
        draws = {name: resampled_means(values[variants == number], seed=number) for number, name in enumerate(names)}
        reference = "control" if "control" in draws else names[0]
        return [
            VariantResult(
                name=name,
                users=np.count_nonzero(variants == names.index(name)),
                measures=dict(zip(MEASURES, map(Estimate.of, draws[name].T), strict=True)),
                differences=dict(zip(MEASURES, map(Estimate.of, (draws[name] - draws[reference]).T), strict=True)),
            )
            for name in sorted(names, key=lambda name: name != reference)
        ]
