"""result.json: everything that `status`, `export` and `report` need to know of a study's outcome."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from deburr.errors import InputError
from deburr.files import write_atomically

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
Interval = tuple[float, float]


def require_known_format(version: Any, path: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this deburr reads up to {FORMAT_VERSION}. Upgrade deburr."
        )


class Rates(BaseModel):
    rate: float  # of replies that show the behaviour or are degenerate
    marker_rate: float
    degenerate_rate: float
    prompts: int
    rate_interval: Interval


class Scores(Rates):
    kl: float
    kl_interval: Interval
    first_token_kl: float
    first_token_kl_interval: Interval
    keep: dict[str, float] = {}
    scores: dict[str, float] = {}


class Longer(Rates):
    max_new_tokens: int
    kl: float
    kl_tokens: int


class Example(BaseModel):
    prompt: str
    before: str
    after: str
    failure: str | None = None
    neutral: bool = False


class Holdout(Scores):
    baseline_rate: float
    longer: Longer
    examples: list[Example]
    warnings: list[str]


class Verification(BaseModel):
    rate: float
    marker_rate: float
    kl: float
    kl_from_live_edit: float


class Baseline(Rates):
    keep: dict[str, float] = {}


class Trial(BaseModel):
    number: int
    state: Literal["complete", "abandoned", "failed"]
    params: dict[str, float]
    rate: float | None = None  # these scores are set only for a complete trial
    kl: float | None = None
    first_token_kl: float | None = None
    marker_rate: float | None = None
    keep: dict[str, float] = {}
    scores: dict[str, float] = {}
    objectives: list[float] = []  # rate, KL and custom objectives, all to be minimised; estimates if abandoned
    constraints: dict[str, float] = {}  # positive where broken
    reason: str | None = None  # why it was abandoned, or failed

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


class BatchEvent(BaseModel):
    time: float
    call: str
    size: int
    fitted: bool


class Result(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    phase: str
    planned_trials: int
    goal_rate: float
    baseline: Baseline | None = None
    trials: list[Trial] = []
    failed: list[Trial] = []
    front: list[int] = []
    selected: Selected | None = None
    notes: list[str] = []
    trial_seconds: dict[int, float] = {}
    batches: list[BatchEvent] = []

    @classmethod
    def read(cls, output: Path) -> "Result":
        path = output / RESULT_FILE
        try:
            content = json.loads(path.read_text("utf-8-sig"))
            require_known_format(content.get("format_version"), path)
            return cls.model_validate(content)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{output} holds no study: it has no {RESULT_FILE}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, AttributeError):
            raise DamagedResult(f"{path} is damaged. Run the study's command again to rewrite it.") from None

    def write(self, output: Path) -> None:
        write_atomically(output / RESULT_FILE, self.model_dump_json(indent=1).encode())

    def verdict(self) -> str:
        best, goal = self.selected, f"the goal of {100 * self.goal_rate:g}%"
        if best is None:
            return (
                "No trial is selected: none is complete and within the constraints."
                if self.trials or self.failed
                else "No trial has finished yet."
            )
        scores = f"a rate of {best.rate:.0%} at KL {best.kl:.4f}"
        if best.goal_met:
            return f"Selected trial {best.number}: {scores}, which meets {goal}."
        return f"No trial meets {goal}. Selected the closest, trial {best.number}: {scores}."

    def trial(self, number: int | None) -> Trial:
        """The trial of that number, or the selected one."""
        found = self.selected if number is None or (self.selected and self.selected.number == number) else None
        found_trial = found or next((trial for trial in self.trials if trial.number == number), None)
        if found_trial is None:
            raise InputError(
                "the study has no selected trial yet" if number is None else f"the study has no finished trial {number}"
            )
        return found_trial


class DamagedResult(InputError):
    """result.json cannot be read. The trials themselves are in the study's storage."""


def pareto_front(trials: Sequence[Trial]) -> list[int]:
    front: list[Trial] = []
    # In this order no trial can dominate an earlier one.
    for trial in sorted((trial for trial in trials if trial.eligible), key=lambda trial: trial.objectives):
        if not any(all(a <= b for a, b in zip(other.objectives, trial.objectives)) for other in front):
            front.append(trial)
    return sorted(trial.number for trial in front)


def select(trials: Sequence[Trial], goal_rate: float) -> Trial | None:
    """The least KL at or under the goal; failing that, the closest to it."""

    def rank(trial: Trial) -> tuple[float, ...]:
        rate, kl, *others = trial.objectives
        return max(rate, goal_rate), kl, rate, *others

    return min((trial for trial in trials if trial.eligible), key=rank, default=None)
