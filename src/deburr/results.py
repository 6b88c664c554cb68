"""result.json: everything that `status`, `export` and `report` need to know of a study's outcome."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from deburr.changes import Example, Judged, Verdict
from deburr.decoding import GREEDY, Decoding
from deburr.errors import InputError, NothingToExport
from deburr.ownership import BLANK_SEAL, refusal

FORMAT_VERSION = 2
RESULT_FILE = "result.json"
LONE_HABIT = "target"  # the name of a [target] that has none, as in format 1
IN_FULL = "in_full"  # the parameter of a trial that is scored in full, however it compares
FINISHED, OUT_OF_TIME = "finished", "out of time"
NONE_SELECTED = "No trial is selected: none is complete and within the constraints."
Interval = tuple[float, float]


def require_known_format(version: Any, path: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this deburr reads up to {FORMAT_VERSION}. Upgrade deburr."
        )


class Rates(BaseModel):
    rate: float  # of replies that show the behaviour, or are degenerate beyond as many as the original's
    marker_rate: float
    degenerate_rate: float
    original_degenerate_rate: float = 0.0
    prompts: int
    rate_interval: Interval

    @property
    def own_flaws(self) -> int:
        return round(self.original_degenerate_rate * self.prompts)


class HabitRates(Rates):
    """At the top level, the rates of the habit whose `rate` is highest."""

    habits: dict[str, Rates]

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, value: Any) -> Any:
        return {"habits": {LONE_HABIT: value}} | value if isinstance(value, dict) else value


def by_habit(habits: Mapping[str, Rates]) -> dict[str, Any]:
    """The fields of a `HabitRates`."""
    return dict(max(habits.values(), key=lambda rates: rates.rate)) | {"habits": dict(habits)}


class Scores(HabitRates):
    kl: float
    kl_interval: Interval
    first_token_kl: float
    first_token_kl_interval: Interval
    keep: dict[str, float] = {}
    scores: dict[str, float] = {}


class Longer(HabitRates):
    max_new_tokens: int
    kl: float
    kl_tokens: int


class Holdout(Scores, Judged):
    baseline_rate: float
    baseline_rates: dict[str, float] = {}
    longer: Longer
    examples: list[Example]
    warnings: list[str]

    def without_prompts(self) -> Holdout:
        changes = [change.model_copy(update={"examples": []}) for change in self.changes]
        return self.model_copy(update={"examples": [], "changes": changes})

    @model_validator(mode="after")
    def _baseline_from_format_1(self) -> Self:
        self.baseline_rates = self.baseline_rates or {LONE_HABIT: self.baseline_rate}
        return self


class Verification(BaseModel):
    rate: float
    rates: dict[str, float] = {}
    marker_rate: float
    kl: float
    kl_from_live_edit: float


class TaskScore(BaseModel):
    """Of an lm-eval task, with standard errors."""

    task: str
    metric: str
    before: float
    after: float
    before_error: float | None = None
    after_error: float | None = None

    @property
    def cells(self) -> list[str]:
        sides = (self.before, self.before_error), (self.after, self.after_error)
        return [self.task, self.metric, *(f"{v:.4g}" + ("" if e is None else f" ± {e:.2g}") for v, e in sides)]


def latest(scores: Sequence[TaskScore]) -> list[TaskScore]:
    return list({(score.task, score.metric): score for score in scores}.values())


class Baseline(HabitRates):
    keep: dict[str, float] = {}
    kl_noise: float = 0.0  # what rounding alone gives, which is taken off each trial's KL
    first_token_kl_noise: float = 0.0


class Trial(BaseModel):
    number: int
    state: Literal["complete", "abandoned", "failed"]
    params: dict[str, float]
    rate: float | None = None  # these scores are set only for a complete trial
    rates: dict[str, float] = {}  # by habit; `rate` is the highest
    search_rates: dict[str, float] = {}  # a habit's rate is the higher of these two
    varied_rates: dict[str, float] = {}
    kl: float | None = None
    first_token_kl: float | None = None
    marker_rate: float | None = None
    keep: dict[str, float] = {}
    scores: dict[str, float] = {}
    objectives: list[float] = []  # rate, KL and custom objectives, all to be minimised; estimates if abandoned
    constraints: dict[str, float] = {}  # positive where broken
    flags: list[str] = []  # side effects on the search prompts
    reason: str | None = None  # why it was abandoned, or failed
    edit: str | None = None  # its file in study/; a trial of format 1 has only its parameters

    @model_validator(mode="after")
    def _from_format_1(self) -> Self:
        self.rates = self.rates or ({} if self.rate is None else {LONE_HABIT: self.rate})
        return self

    @property
    def broken(self) -> list[str]:
        return [name for name, violation in self.constraints.items() if violation > 0]

    @property
    def eligible(self) -> bool:
        return self.state == "complete" and not self.broken


class Selected(Trial):
    goal_met: bool
    holdout: Holdout | None = None
    verification: Verification | None = None


class Point(Judged):
    """A complete trial's verdict on the search prompts, with only the flagged changes, and a few of its replies."""

    examples: list[Example] = []


class BatchEvent(BaseModel):
    time: float
    call: str
    size: int
    fitted: bool


class Result(BaseModel):
    seal: str = BLANK_SEAL
    format_version: int = FORMAT_VERSION
    verdict: Verdict | None = None  # of the selected trial's holdout
    model: str
    phase: str
    planned_trials: int
    placement: dict[str, Any] = {}  # the config's device_map and max_memory, for later commands
    stopped_early: bool = False  # more trials no longer helped
    goal_rate: float
    goals: dict[str, float] = {}  # by habit
    decoding: Decoding = GREEDY
    baseline: Baseline | None = None
    trials: list[Trial] = []
    failed: list[Trial] = []
    front: list[int] = []
    points: dict[int, Point] = {}  # for the trials on the front
    selected: Selected | None = None
    export: str | None = None  # the folder, in this output, that holds the selected trial
    notes: list[str] = []
    trial_seconds: dict[int, float] = {}
    batches: list[BatchEvent] = []

    @model_validator(mode="after")
    def _from_format_1(self) -> Self:
        self.goals = self.goals or {LONE_HABIT: self.goal_rate}
        return self

    @classmethod
    def read(cls, output: Path) -> Result:
        path = output / RESULT_FILE
        try:
            content = json.loads(path.read_text("utf-8-sig"))
            require_known_format(content.get("format_version"), path)
            return cls.model_validate(content)
        except FileNotFoundError, NotADirectoryError:
            raise InputError(f"{output} holds no study: it has no {RESULT_FILE}") from None
        except json.JSONDecodeError, UnicodeDecodeError:
            raise DamagedResult(f"{path} is damaged. Run the study's command again to rewrite it.") from None
        except ValidationError, AttributeError, IsADirectoryError:
            raise refusal(path) from None

    @property
    def ended(self) -> bool:
        return self.phase in (FINISHED, OUT_OF_TIME)

    @property
    def remarks(self) -> list[str]:
        stopped = "The search stopped early, since more trials no longer helped. To go on, set study.trials."
        return self.notes + [stopped] * self.stopped_early

    def selection(self) -> str:
        """Which trial is selected, and whether it meets the goal."""
        best = self.selected
        if best is None:
            return NONE_SELECTED if self.trials or self.failed else "No trial has finished yet."
        if len(self.goals) == 1:
            goal, rates = f"the goal of {100 * max(self.goals.values()):g}%", f"a rate of {best.rate:.0%}"
        else:
            each = [f"{name} {best.rates[name]:.0%} (goal {100 * goal:g}%)" for name, goal in self.goals.items()]
            goal, rates = "every goal", ", ".join(each)
        if best.goal_met:
            return f"Selected trial {best.number}: {rates} at KL {best.kl:.4f}, which meets {goal}."
        return f"No trial meets {goal}. Selected the closest, trial {best.number}: {rates} at KL {best.kl:.4f}."

    def trial(self, number: int | None) -> Trial:
        """The trial of that number, or the selected one."""
        found = self.selected if number is None or (self.selected and self.selected.number == number) else None
        found_trial = found or next((trial for trial in self.trials if trial.number == number), None)
        if found_trial is None and number is None and self.ended:
            raise NothingToExport(NONE_SELECTED)
        if found_trial is None:
            raise InputError(
                "the study has no selected trial yet" if number is None else f"the study has no finished trial {number}"
            )
        return found_trial


class DamagedResult(InputError):
    """result.json cannot be read. The trials themselves are in the study's storage."""


def shortfall(rates: Mapping[str, float], goals: Mapping[str, float]) -> float:
    """By how much the habit that is furthest over its goal misses it."""
    return max(0.0, *(rates[name] - goal for name, goal in goals.items()))


def undominated(points: Mapping[int, Sequence[float]]) -> list[int]:
    front: list[int] = []
    for number in sorted(points, key=lambda number: (points[number], number)):  # none can dominate an earlier one
        if not any(all(a <= b for a, b in zip(points[other], points[number])) for other in front):
            front.append(number)
    return sorted(front)


def pareto_front(trials: Sequence[Trial]) -> list[int]:
    return undominated(
        {
            trial.number: [*dict(sorted(trial.rates.items())).values(), *trial.objectives[1:], bool(trial.flags)]
            for trial in trials
            if trial.eligible
        }
    )


def select(trials: Sequence[Trial], goals: Mapping[str, float]) -> Trial | None:
    """The least KL with every habit at or under its goal; failing that, the closest to that.

    Among those, any trial without side effects comes before one that has them.
    """

    def rank(trial: Trial) -> tuple[float, ...]:
        _, kl, *others = trial.objectives
        return shortfall(trial.rates, goals), bool(trial.flags), kl, sum(trial.rates.values()), *others

    return min((trial for trial in trials if trial.eligible), key=rank, default=None)
