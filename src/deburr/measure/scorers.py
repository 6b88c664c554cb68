"""Users' own scorers, from a module path, a file or an entry point."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from deburr.config import ScorerSpec
from deburr.data.conversation import Asked
from deburr.errors import DeburrError, NonFiniteError
from deburr.user_code import code_digests, load_function

ENTRY_POINT_GROUP = "deburr.scorers"


@dataclass(frozen=True)
class Sample:
    """What a scorer is given. It returns one number."""

    prompts: list[str]  # the last user turn of each target prompt in the split being scored
    replies: list[str]  # the edited model's whole answers to them
    generate: Callable[[list[Asked]], list[str]]  # the edited model's answers to any other prompts


class ScorerFailed(DeburrError):
    """The user's function raised."""


class Scorer:
    def __init__(self, spec: ScorerSpec) -> None:
        self.spec = spec
        self._function = load_function("scorer", spec.scorer, ENTRY_POINT_GROUP, None, **spec.options)
        self.code = code_digests(self._function)

    def score(self, sample: Sample) -> float:
        try:
            value = float(self._function(sample, **self.spec.options))
        except DeburrError:
            raise
        except Exception as error:
            raise ScorerFailed(f"scorer {self.spec.label} failed: {type(error).__name__}: {error}") from error
        if not math.isfinite(value):
            raise NonFiniteError(f"scorer {self.spec.label} returned {value}")
        return value

    def violation(self, value: float) -> float:
        """Positive by as much as the value is out of bounds."""
        low, high = self.spec.min, self.spec.max
        return max(-math.inf if low is None else low - value, -math.inf if high is None else value - high)
