"""A study as its output folder holds it, for what comes after the search. Nothing here reads the user's files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from deburr.config import Config, Loading
from deburr.edit.projection import Edit
from deburr.errors import InputError
from deburr.export.checkpoint import Checkpoint
from deburr.export.manifest import StoredHabit
from deburr.habits.habit import Task
from deburr.judges import Judge, judges_of
from deburr.model.fingerprint import base_model
from deburr.pipeline.model import Model
from deburr.results import Holdout, Result, TaskScore, Trial, latest
from deburr.study import format1
from deburr.study.artifacts import Artifacts
from deburr.study.definition import Definition
from deburr.study.stages import DEFINITION, ORIGINAL, PROMPTS, SITES, Stages, edit_of, task_scores_of

if TYPE_CHECKING:
    from deburr.measure.holdout import Examiner
    from deburr.measure.scorers import Scorer


@dataclass(frozen=True)
class SavedStudy:
    result: Result
    stages: Stages
    judges: Mapping[str, Judge] = field(default_factory=dict)  # those that the user has named

    @classmethod
    def read(cls, output: Path, config: Config | None = None) -> SavedStudy:
        """A study names no code and no address that reading it could run or reach. A judge comes from `config`."""
        study = cls(Result.read(output), Stages(Artifacts(output)), judges_of(config) if config else {})
        for name, judge in study.judges.items():
            if name not in study.definition.habits or judge.identity != study.definition.habits[name].judge:
                raise InputError(f"the judge of {name} is not the one that the study in {output} was run with")
            judge.memory.keep_in(study.stages.artifacts.folder)
        return study

    @property
    def definition(self) -> Definition:
        return self.stages.require(DEFINITION)

    @cached_property
    def task(self) -> Task:
        if missing := [name for name, spec in self.definition.habits.items() if spec.judge and name not in self.judges]:
            raise InputError(f"new replies need the judge of {missing[0]}: give the study's config with --config")
        return self.definition.task(self.stages.require(PROMPTS), self.result.goals, self.judges)

    @property
    def habits(self) -> list[StoredHabit]:
        baseline = self.stages.require(ORIGINAL).scores
        return [
            StoredHabit(
                name=spec.name,
                markers=spec.markers,
                judged_by=[] if spec.markers else spec.signs,
                stays=spec.remove is None,
                goal=self.result.goals[spec.name] if spec.remove else spec.min_rate,
                baseline_rate=baseline.habits[spec.name].rate if spec.remove else baseline.keep[spec.name],
            )
            for spec in self.definition.habits.values()
        ]

    def model(self, name: str | None = None, trust_remote_code: bool = False) -> Model:
        """Whether to run a repository's code is for this user to say, not for whoever made the study."""
        definition = self.definition
        source = base_model(name or self.result.model, definition.revision, definition.model)
        placement = self.result.placement if _has_devices(self.result.placement) else {}
        loading = Loading(**definition.settings.loading | placement, trust_remote_code=trust_remote_code)
        return Model(source, definition.settings.dtype, loading, style=definition.style(self.stages.require(PROMPTS)))

    def task_scores(self, trial: int) -> list[TaskScore]:
        """The latest for each task and metric."""
        stored = takewhile(self.stages.has, (task_scores_of(trial, number) for number in count()))
        return latest([score for stage in stored for score in self.stages.require(stage)])

    def add_task_scores(self, trial: int, scores: list[TaskScore]) -> None:
        free = next(stage for number in count() if not self.stages.has(stage := task_scores_of(trial, number)))
        self.stages.once(free, lambda: scores)

    def examiner(self, model: Model, scorers: Sequence[Scorer] = ()) -> Examiner:
        from deburr.measure.holdout import Examiner

        task = self.task  # before the model is loaded, since it may be refused
        return Examiner(model.engine, task, self.stages.require(ORIGINAL).asking, scorers)

    def holdout(self, trial: Trial, model: Model, examiner: Examiner) -> Holdout:
        noise = self.stages.require(ORIGINAL).scores.kl_noise
        return examiner.score(model.subject(self.edit(trial, model)), trial, noise)

    def edit(self, trial: Trial, model: Model | None = None, scale: float = 1.0) -> Edit:
        """For a scaled edit or one of format 1, the norms to preserve come from the model, if one is given."""
        stored = self.stages.require(edit_of(trial.number)) if trial.edit else None
        if stored and scale == 1:
            return stored
        edit = (stored or format1.edit(trial.params, self.stages.artifacts)).scaled(scale)
        if model is None or not self.definition.settings.search.preserve_norms:
            return edit
        on_disk, checkpoint = {site.name: site.tensors for site in self.stages.require(SITES)}, Checkpoint(model.source)
        return edit.preserving_norms(
            lambda name: checkpoint.matrices(tensors) if (tensors := on_disk[name]) else model.matrices(name)
        )


def _has_devices(placement: Mapping[str, Any]) -> bool:
    """A study may have moved to a machine with fewer accelerators."""
    mapped = placement.get("device_map", {})
    names = [*placement.get("max_memory", ()), *(mapped.values() if isinstance(mapped, dict) else [mapped])]
    numbers = [
        int(found[1] or 0) for name in names if (found := re.fullmatch(r"(?:cuda|xpu|mps|(?=\d)):?(\d*)", str(name)))
    ]
    return max(numbers, default=-1) < torch.accelerator.device_count()
