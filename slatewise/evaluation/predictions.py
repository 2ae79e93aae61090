"""How well the priors foretell the intents of the next consumed watch."""

import numpy as np

from slatewise.evaluation.report import FamilyQuality
from slatewise.evaluation.trials import Columns
from slatewise.features.events import CONSUMED
from slatewise.features.intents import EXPLORATION
from slatewise.features.keys import NO_KEY, look_up
from slatewise.models import metrics
from slatewise.models.examples import Examples, labelled_families, log_losses
from slatewise.models.priors import Heads, heads_from_counts
from slatewise.workers.engine import Engine, Result

_MOST_WATCHES = 300_000


class Predictions:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._watches, self._count = engine, Columns(), 0

    def note(self, result: Result) -> None:
        """Each consumed watch is both a prediction, and the label of the user's one before."""
        events = np.flatnonzero(result.moments.outcomes == CONSUMED)
        if self._count > _MOST_WATCHES or not len(events):
            return
        self._count += len(events)
        moments, heads, model = (result.moments.take(events), result.reranked.heads, self._engine.serving.intent)
        tops = result.reranked.tops.take(events, axis=0)
        self._watches.add(
            place=result.batch.user_keys[events] + moments.profiles["lifetime_watches"].astype(np.int64),
            explore=heads.explore[events],
            mixtures=heads.mixtures[events].astype(np.float32),
            top_keys=np.where(tops["intent"] >= 0, self._engine.catalog.arrays.intents["key"][tops["intent"]], NO_KEY),
            top_priors=tops["probability"].astype(np.float32),
            repeat_slow=moments.profiles["repeat_slow"],
            evidence=moments.evidence,
            explored=moments.explored,
            label_keys=moments.label_keys,
            label_shares=moments.label_shares,
            popularity=model.popularity.shares(moments.label_keys) if model else np.zeros(moments.label_keys.shape),
        )

    def judge(self) -> list[FamilyQuality]:
        if not self._count:
            return []
        column = self._watches.joined
        places, first = np.unique(column("place"), return_index=True)
        found = look_up(places, column("place") + 1)
        rows, labels = np.flatnonzero(found >= 0), first[found[found >= 0]]
        explored, keys, evidence = (column("explored")[labels], column("label_keys")[labels], column("evidence")[rows])
        labelled = labelled_families(keys, explored)
        examples = Examples(
            np.empty(0), evidence, explored, keys, column("label_shares")[labels], labelled, labels, rows
        )
        served, counts = (
            Heads(column("explore")[rows], column("mixtures")[rows]),
            heads_from_counts(column("repeat_slow")[rows], evidence),
        )
        losses = [log_losses(heads, examples, column("popularity")[labels]) for heads in (served, counts)]
        qualities = []
        for number, family in enumerate(self._engine.catalog.families):
            if number == EXPLORATION:
                priors, happened = served.explore[explored >= 0], explored[explored >= 0] == 1
            else:
                # One against the rest, over the user's likeliest intents.
                top_keys = column("top_keys")[rows, number]
                pairs = (top_keys != NO_KEY) & (keys[:, number, None] != NO_KEY)
                priors, happened = (
                    column("top_priors")[rows, number][pairs],
                    (top_keys == keys[:, number, None])[pairs],
                )
            if happened.any():
                qualities.append(
                    FamilyQuality(
                        family=family,
                        examples=labelled[:, number].sum(),
                        auc=metrics.auc(priors, happened),
                        calibration_error=metrics.calibration_error(priors, happened),
                        mean_ratio=priors.mean() / happened.mean(),
                        log_loss=losses[0][number],
                        counts_log_loss=losses[1][number],
                        calibration=metrics.calibration(priors, happened).tolist(),
                    )
                )
        return qualities
