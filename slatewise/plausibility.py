"""Signs that times are in the wrong unit. `import` and `check` both look for them."""

import random
from collections import defaultdict
from statistics import median

#: An earlier time is most likely a number in a larger unit than it was read in.
START_OF_1971_MS = 365 * 24 * 3600 * 1000

_SAMPLE_SIZE = 2000
#: Past these, a typical watch or item is too long for seconds: one and a half hours, and three.
_LONGEST_MEDIAN_S = {"watch_s": 5400, "duration_s": 10_800}
_SHORTEST_MEDIAN_S = {"watch_s": 0.2, "duration_s": 2}
#: Skips can hold the median down, so the long end of the sample is a witness too.
_LONGEST_NINTH_DECILE_S = 6 * 3600


class UnitSamples:
    """Keeps an even sample of each field's positive values, in bounded memory."""

    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._shares = dict.fromkeys(_LONGEST_MEDIAN_S, 1.0)
        self._random = random.Random(0).random

    def add(self, field: str, seconds: float | None) -> None:
        if seconds and seconds > 0 and self._random() < self._shares[field]:
            sample = self._samples[field]
            sample.append(seconds)
            if len(sample) > _SAMPLE_SIZE:
                del sample[::2]
                self._shares[field] /= 2

    def doubts(self) -> dict[str, str]:
        """A field to what is odd about it."""
        doubts = {}
        for field, sample in self._samples.items():
            middle, high = median(sample), sorted(sample)[len(sample) * 9 // 10]
            if middle > _LONGEST_MEDIAN_S[field] or high > _LONGEST_NINTH_DECILE_S:
                doubts[field] = f"{field} has a median of {middle:,.0f} seconds, so it may be in milliseconds"
            elif middle < _SHORTEST_MEDIAN_S[field]:
                doubts[field] = f"{field} has a median of {middle:.2g} seconds, so it may be in a larger unit"
        return doubts
