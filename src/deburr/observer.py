"""How a program follows a run."""

from deburr.batching import Attempt
from deburr.results import Result


class Observer:
    """Override what you want to hear of."""

    def phase(self, name: str) -> None:
        """A stage begins."""

    def batch(self, attempt: Attempt) -> None:
        """A batch fitted, or ran out of memory."""

    def result(self, result: Result) -> None:
        """result.json was rewritten."""
