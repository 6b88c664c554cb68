"""What a study is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from deburr.data.encoded import Prompt
from deburr.data.pairs import Pair
from deburr.data.splits import Splits
from deburr.decoding import Decoding
from deburr.habits.finding import Detector


@dataclass(frozen=True)
class Habit:
    name: str
    detector: Detector
    prompts: Splits[Prompt]  # that bring it out
    goal: float  # the most that its rate may be, or the least if it stays
    stays: bool = False  # as a [[keep]] table's does
    keeps_meaning: bool = False  # only its wording is to go
    pairs: Sequence[Pair] = ()  # of its fit prompts


@dataclass(frozen=True)
class Conditions:
    """How the model is asked, and how much of its answer is looked at."""

    decoding: Decoding
    max_new_tokens: int
    kl_tokens: int
    system_prompt: str = ""  # these two are already in the study's own prompts
    reply_prefix: str = ""


@dataclass(frozen=True)
class Task:
    habits: list[Habit]
    neutral: Splits[Prompt]
    conditions: Conditions

    @property
    def targets(self) -> list[Habit]:
        return [habit for habit in self.habits if not habit.stays]

    @property
    def keeps(self) -> list[Habit]:
        return [habit for habit in self.habits if habit.stays]

    def opens_with_habit(self, beginning: str) -> bool:
        """A judge is not asked about a few words."""
        return any(habit.detector.instant and habit.detector.find("", beginning).shown for habit in self.targets)

    @property
    def goals(self) -> dict[str, float]:
        return {habit.name: habit.goal for habit in self.targets}
