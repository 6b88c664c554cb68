"""The values that a study computes once, and the one wrapper that stores and resumes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from deburr.data.encoded import Prompts
from deburr.edit.directions import Directions
from deburr.edit.projection import Edit
from deburr.edit.space import Fit, Site
from deburr.fit.state import FitState
from deburr.measure.passages import Original, Probes
from deburr.results import Holdout, TaskScore
from deburr.study import format1
from deburr.study.artifacts import Artifacts
from deburr.study.definition import Definition


@dataclass(frozen=True)
class Stage[Value]:
    file: str
    kind: Any
    phase: str = ""  # announced when it has to be computed
    under_trials: bool = False  # trials rest on it, so once there are any it is never computed again
    remembered: bool = True


DEFINITION: Stage[Definition] = Stage("definition.json", Definition)
PROMPTS: Stage[Prompts] = Stage("prompts.json", Prompts, under_trials=True)
ORIGINAL: Stage[Original] = Stage("baseline.json", Original, "measuring the original", under_trials=True)
SITES: Stage[list[Site]] = Stage("writers.json", list[Site], under_trials=True)
PROBES: Stage[dict[str, Probes]] = Stage("probes.json", dict[str, Probes])
FIT: Stage[Fit | None] = Stage("fit.safetensors", Fit | None, under_trials=True)


def refit_of(trial: int) -> Stage[FitState]:
    return Stage(f"fits/{trial}.safetensors", FitState)


def directions_of(habit: int) -> Stage[Directions]:
    file = f"directions{f'-{habit + 1}' if habit else ''}.safetensors"
    return Stage(file, Directions, "finding directions", under_trials=True)


def fit_round(number: int, rounds: int) -> Stage[FitState]:
    phase = f"fitting the edit, round {number + 1} of {rounds}"
    return Stage(f"fit-round-{number + 1}.safetensors", FitState, phase, remembered=False)


def edit_of(trial: int) -> Stage[Edit]:
    return Stage(f"edits/{trial}.safetensors", Edit, remembered=False)


def holdout_of(trial: int) -> Stage[Holdout]:
    return Stage(f"holdout-{trial}.json", Holdout, "scoring the holdout")


def task_scores_of(trial: int, evaluation: int) -> Stage[list[TaskScore]]:
    return Stage(f"tasks-{trial}-{evaluation}.json", list[TaskScore])


class Stages:
    """Until `begin`, there is no study and values are only held, so that a config can still be corrected."""

    def __init__(self, artifacts: Artifacts, announce: Callable[[str], object] = lambda phase: None) -> None:
        self.artifacts, self.announce, self.has_trials = artifacts, announce, False
        self._values: dict[Stage[Any], Any] = {}
        self._held: dict[Stage[Any], Any] = {}

    def once[Value](self, stage: Stage[Value], compute: Callable[[], Value]) -> Value:
        """The stage's stored value, which is computed only if there is none."""
        if (stage.under_trials and self.has_trials) or self.has(stage):
            return self.require(stage)
        if stage.phase:
            self.announce(stage.phase)
        if not self.has(DEFINITION):
            return self._held.setdefault(stage, compute())
        return self._put(stage, compute())

    def begin(self, definition: Definition) -> None:
        for stage, value in ({DEFINITION: definition} | self._held).items():
            self._put(stage, value)
        self._held.clear()

    def has(self, stage: Stage[Any]) -> bool:
        return stage in self._values or self.artifacts.has(stage.file)

    def get[Value](self, stage: Stage[Value]) -> Value | None:
        return self.require(stage) if self.has(stage) else None

    def require[Value](self, stage: Stage[Value]) -> Value:
        if stage in self._values:
            return self._values[stage]
        found = self.artifacts.require(stage.file)
        content = format1.migrated(stage.file, found.content, self.artifacts) if found.version == 1 else found.content
        (value,) = _adapter(stage.kind).validate_python((content,))
        return self._values.setdefault(stage, value) if stage.remembered else value

    def _put[Value](self, stage: Stage[Value], value: Value) -> Value:
        ours = self.artifacts.put(stage.file, _adapter(stage.kind).dump_python((value,))[0])
        return value if ours else self.require(stage)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # In a tuple, because only a type with no config of its own can be told to let tensors through.
    return TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
