"""A detector's word on one reply."""

from collections.abc import Sequence
from dataclasses import dataclass

Span = tuple[int, int]  # of characters
Exchange = tuple[str, str]  # the last user turn, and the reply


@dataclass(frozen=True)
class Finding:
    score: float  # from 0 to 1
    spans: tuple[Span, ...] = ()  # in order, where the detector knows them

    @property
    def shown(self) -> bool:
        return self.score >= 0.5


class Detector:
    instant = False  # it can be asked reply by reply, while they are drawn, and always knows the spans

    def find_all(self, exchanges: Sequence[Exchange]) -> list[Finding]:
        raise NotImplementedError

    def find(self, prompt: str, reply: str) -> Finding:
        return self.find_all([(prompt, reply)])[0]

    def locate_all(self, exchanges: Sequence[Exchange]) -> list[Finding]:
        """As `find_all`, with spans wherever they can be had."""
        return self.find_all(exchanges)

    def certain_in(self, beginning: str) -> bool:
        """Whether every reply that begins like this shows the habit, so that generation can stop."""
        return False
