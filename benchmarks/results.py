"""What a benchmark reports."""

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.name:58}{self.text}"


class Target(NamedTuple):
    """A ratio of two things that were measured in the same run."""

    name: str
    ratio: float
    least: float

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.least

    def __str__(self) -> str:
        return f"{self.name:58}{self.ratio:.2f}, wanted {self.least:.2f}: {'met' if self.is_met else 'MISSED'}"
