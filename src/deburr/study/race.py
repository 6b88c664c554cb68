"""What one trial's race is run on and against, and what is known of the trial so far."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from deburr.edit.live import Subject
from deburr.edit.space import Taught
from deburr.habits.habit import Habit
from deburr.measure.evaluation import Evaluation
from deburr.measure.passages import Original, Probes
from deburr.measure.replies import Outcome
from deburr.results import Point, Scores, shortfall
from deburr.study.trials import Record

_FLAGGED_TRIES = 8


@dataclass(frozen=True)
class Track:
    """What all of a study's races have in common."""

    evaluation: Evaluation
    original: Original
    probes: Mapping[str, Probes]  # by habit, as is the next
    taught: Mapping[str, Taught]
    racing: bool
    # Earlier trials' replies, by habit and prompt. As guesses they save time, and change nothing.
    drafts: dict[tuple[str, int], deque[list[int]]] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=3))
    )


@dataclass(frozen=True)
class Race:
    track: Track
    subject: Subject
    fit: int  # the trial whose fit this one uses
    earlier: Sequence[Record]
    racing: bool
    rival: Record | None  # the trial that would be selected so far

    @property
    def evaluation(self) -> Evaluation:
        return self.track.evaluation

    @property
    def slack(self) -> float:
        """How far over its goal a habit may be, and the trial still win."""
        return 1.0 if self.rival is None else shortfall(self.rival.rates, self.evaluation.task.goals)

    @property
    def only_kl_can_win(self) -> bool:
        """A rival that misses the goal or has side effects can be beaten at any KL, until many have tried."""
        if self.rival is None or self.slack:
            return False
        goals = self.evaluation.task.goals
        flagged = sum(bool(one.trial.flags) and not shortfall(one.rates, goals) for one in self.earlier)
        return not self.rival.trial.flags or flagged >= _FLAGGED_TRIES

    def limit(self, habit: Habit) -> float:
        return habit.goal + self.slack + 1e-9

    def allowed(self, habit: Habit) -> int:
        return math.floor(self.limit(habit) * len(habit.prompts.search))


@dataclass(frozen=True)
class Evidence:
    """Rates and KL start as the rival's, which is what the sampler hears if the race ends early."""

    rates: Mapping[str, float]
    kl: float
    margins: dict[str, float] = field(default_factory=dict)
    divergences: Mapping[int, np.ndarray] = field(default_factory=dict)  # by passage
    keep: dict[str, float] = field(default_factory=dict)
    constraints: dict[str, float] = field(default_factory=dict)
    failed_probes: dict[str, list[int]] = field(default_factory=dict)
    outcomes: Mapping[str, list[Outcome]] = field(default_factory=dict)
    replied: bool = False
    scores: Scores | None = None
    flags: list[str] = field(default_factory=list)
    point: Point | None = None

    @property
    def prompt_kls(self) -> list[np.ndarray]:
        return [self.divergences[index] for index in sorted(self.divergences)]


@dataclass(frozen=True)
class Decision:
    evidence: Evidence
    abandon: str | None = None  # the reason
