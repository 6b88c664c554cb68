"""Where the fit stands after a round. Nothing else carries over, so it can be resumed from here."""

from dataclasses import dataclass, field

from deburr.edit.space import Fit
from deburr.measure.passages import Phrase, Slip


@dataclass(frozen=True)
class Example:
    """A better and a worse reply, from where they part, with the original's log-probability of each."""

    better: Phrase
    worse: Phrase
    logprobs: tuple[float, float]


@dataclass(frozen=True)
class Lesson:
    slips: list[Slip]  # of the original
    survivors: list[Slip] = field(default_factory=list)  # those that the edit so far had not stopped
    unmarked: list[Phrase] = field(default_factory=list)  # from the original's other replies
    sentences: float = 1.0  # in one of those, on average
    examples: list[Example] = field(default_factory=list)  # whole replies, where no part of one is to blame
    replies: list[Phrase] = field(default_factory=list)  # whole ones, to be read for a long list's markers


@dataclass(frozen=True)
class FitState:
    fit: Fit
    lessons: dict[str, Lesson]  # by habit
