"""Judge a trial's slates on what each user went on to watch."""

from collections.abc import Iterable, Mapping

import numpy as np

from slatewise.evaluation import baselines
from slatewise.evaluation.methods import OURS, RANKER, Method
from slatewise.evaluation.report import Lead, Row, Table
from slatewise.evaluation.statistics import Estimate, ratio, resampled_means, user_means
from slatewise.evaluation.trials import Columns, Trial
from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.keys import NO_KEY, look_up
from slatewise.models import metrics

NEXT_WATCHES = 5
NDCG, ILD, MISSED = range(3)
_SLATES_AT_ONCE = 64


def watches_around(watches: Columns, users: Array, sequences: Array, steps: Array) -> Array:
    """i8[moments, steps]: the key of each user's watch that many after their moment's latest, or NO_KEY."""
    places, first = np.unique(watches.joined("user") + watches.joined("sequence"), return_index=True)
    keys: Array = np.append(watches.joined("item")[first], NO_KEY)[
        look_up(places, (users + sequences)[:, None] + steps)
    ]
    return keys


def _measure(slates: Array, wanted: Array, catalog: Catalog) -> Array:
    """f[moments, 3], from the keys i8[moments, SIZE] and i8[moments, NEXT_WATCHES]."""
    measures = np.empty((len(slates), 3))
    hits = (slates[:, :, None] == wanted[:, None, :]).any(axis=2) & (slates != NO_KEY)
    distinct = np.count_nonzero(np.diff(np.sort(wanted, axis=1), axis=1, prepend=NO_KEY), axis=1)
    measures[:, NDCG] = metrics.ndcg(hits, distinct)
    rows = catalog.rows_of(np.hstack([slates, wanted]).ravel()).reshape(len(slates), -1)
    # In pieces, since a piece's vectors are as long as the topics that it holds.
    for start in range(0, len(slates), _SLATES_AT_ONCE):
        piece = slice(start, start + _SLATES_AT_ONCE)
        shown, watched = np.split(catalog.topic_shares(rows[piece]), [slates.shape[1]], axis=1)
        weights = watched.sum(axis=1)
        measures[piece, ILD] = metrics.intra_list_distance(shown)
        measures[piece, MISSED] = ratio((weights * ~shown.any(axis=1)).sum(axis=1), weights.sum(axis=1))
    return measures


class Scores:
    """Of the moments after which the user watched something."""

    def __init__(self, trial: Trial, watches: Columns, catalog: Catalog) -> None:
        self._catalog = catalog
        users, sequences = trial.moments.joined("user"), trial.moments.joined("sequence")
        wanted = watches_around(watches, users, sequences, np.arange(1, NEXT_WATCHES + 1))
        judged = wanted[:, 0] != NO_KEY
        self.wanted = wanted[judged]
        self.moments = {name: trial.moments.joined(name)[judged] for name in list(trial.moments)}
        self.slates = {
            method: trial.slates.joined(method)[judged] for method in list(trial.slates) if isinstance(method, Method)
        }
        self.measures = (
            {method: _measure(keys, self.wanted, catalog) for method, keys in self.slates.items()}
            if judged.any()
            else {}
        )

    def draws(self, methods: Iterable[Method], rows: Array | slice = slice(None)) -> dict[Method, Array]:
        """Each method's resampled means, f[1 + resamples, 3]."""
        methods = list(dict.fromkeys(methods))
        values = np.hstack([self.measures[method][rows] for method in methods])
        means = resampled_means(user_means(self.moments["user"][rows], values))
        return dict(zip(methods, np.split(means, len(methods), axis=1), strict=True))

    def table(self, title: str, methods: list[Method], rows: Array | slice = slice(None)) -> Table:
        """The first method is the reference."""
        draws, users = self.draws(methods, rows), self.moments["user"][rows]
        live = np.count_nonzero(~self._catalog.arrays.items["deleted"][: len(self._catalog)])
        lines = []
        for method, means in draws.items():
            ndcg, ild, missed = map(Estimate.of, means.T)
            ndcg_change, ild_change, missed_change = map(Estimate.of, ratio(means, draws[methods[0]]).T - 1)
            shown = np.count_nonzero(self._catalog.rows_of(np.unique(self.slates[method][rows])) != UNKNOWN)
            lines.append(
                Row(
                    name=method.name,
                    setting=method.setting,
                    ndcg=ndcg,
                    ild=ild,
                    topics_missed=missed,
                    coverage=shown / max(int(live), 1),
                    ndcg_change=ndcg_change,
                    ild_change=ild_change,
                    topics_missed_change=missed_change,
                )
            )
        return Table(title=title, reference=methods[0].name, users=len(np.unique(users)), slates=len(users), rows=lines)

    def frontier(self, name: str) -> list[Method]:
        return [method for method in self.measures if method.name == name and method.setting is not None]

    def lead(self) -> Lead | None:
        ours = Method(OURS)
        frontiers = {
            name: [Method(RANKER), *self.frontier(name)] for name in baselines.TRADE_OFFS if self.frontier(name)
        }
        draws = self.draws([ours, *(method for methods in frontiers.values() for method in methods)])
        if not frontiers or np.isnan(draws[ours][0, ILD]):
            return None
        rivals = np.array([_ndcg_at(draws[ours][:, ILD], methods, draws) for methods in frontiers.values()])
        rival = list(frontiers)[rivals[:, 0].argmax()]
        return Lead(
            rival=rival,
            rival_ndcg=rivals[:, 0].max(),
            gain=Estimate.of(ratio(draws[ours][:, NDCG], rivals.max(axis=0)) - 1),
            within_frontier=bool(draws[ours][0, ILD] <= max(draws[method][0, ILD] for method in frontiers[rival])),
        )


def _ndcg_at(ilds: Array, methods: list[Method], draws: Mapping[Method, Array]) -> list[float]:
    """Along a frontier, for each resample."""
    points = np.stack([draws[method] for method in methods], axis=1)
    points = np.take_along_axis(points, np.argsort(points[:, :, ILD], axis=1)[:, :, None], axis=1)
    return [np.interp(ild, line[:, ILD], line[:, NDCG]) for ild, line in zip(ilds, points, strict=True)]
