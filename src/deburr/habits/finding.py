"""A detector's word on one reply."""

from dataclasses import dataclass
from typing import Protocol

Span = tuple[int, int]  # of characters


@dataclass(frozen=True)
class Finding:
    score: float  # from 0 to 1
    spans: tuple[Span, ...] = ()  # in order, where the detector knows them

    @property
    def shown(self) -> bool:
        return self.score >= 0.5


class Detector(Protocol):
    def find(self, prompt: str, reply: str) -> Finding:
        """`prompt` is the last user turn."""

    def certain_in(self, beginning: str) -> bool:
        """Whether every reply that begins like this shows the habit, so that generation can stop."""
