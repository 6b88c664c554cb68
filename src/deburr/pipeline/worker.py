"""One process's hold on a study: its checked inputs, its storage, and its turn among other workers."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from deburr import ownership
from deburr.config import Config
from deburr.edit.space import Site
from deburr.errors import InputError
from deburr.export.manifest import Manifest
from deburr.files import make_folder
from deburr.habits.habit import Task
from deburr.observer import Observer
from deburr.pipeline.exporting import destination_in, export_trial
from deburr.pipeline.inputs import Inputs
from deburr.pipeline.progress import Progress
from deburr.pipeline.rehearsal import clear_rehearsals, rehearse
from deburr.pipeline.saved import SavedStudy
from deburr.results import RESULT_FILE, Point, Result, Selected, Trial, Verification, pareto_front, select, shortfall
from deburr.study import format1
from deburr.study.artifacts import Artifacts
from deburr.study.databases import PostgreSQL, open_database
from deburr.study.definition import require_unchanged
from deburr.study.output import earlier_result, require_usable
from deburr.study.sampling import count_objectives, planned_trials
from deburr.study.stages import DEFINITION, ORIGINAL, Stages, holdout_of
from deburr.study.trials import Record, Trials

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, config: Config, observer: Observer) -> None:
        """Refuses bad input before it writes anything."""
        require_usable(config.output)
        self._config, self._database = config, open_database(config.output, config.study)
        mirror = self._database if isinstance(self._database, PostgreSQL) else None
        self.progress = Progress(config.output, self._database, self._outcome, observer)
        self.stages = Stages(Artifacts(config.output, mirror), self.progress.phase)
        self.inputs = Inputs.read(config, self.stages)
        loading = partial(self.progress.interlude, "loading the model")
        self.model = replace(self.inputs.model(), on_attempt=self.progress.batch, while_loading=loading)
        self._trials: Trials | None = None
        self._exported: Trial | None = None
        self._destination = destination_in(config, self.model, lambda: [record.trial for record in self._records()])
        if self.stages.has(DEFINITION):
            self._join()
        self._destination.require_replaceable()
        make_folder(config.output)

    def close(self) -> None:
        if self._trials is not None:
            self._trials.close()

    @property
    def trials(self) -> Trials:
        assert self._trials is not None, "begin() comes first"
        return self._trials

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Work that one worker does for all."""
        with self._database.lock(name):
            if self._trials is None and self.stages.has(DEFINITION):  # another has begun the study meanwhile
                self.inputs = Inputs.read(self._config, self.stages)
                self.model.dtype = self.inputs.definition.settings.dtype
                self._join()
            yield

    def begin(self, task: Task, sites: list[Site]) -> None:
        """From here on the output holds a study, and its settings are fixed."""
        if self._trials is None:
            definition, notes = self.inputs.definition, [*self.inputs.sets.notes, *self.model.remarks(sites)]
            self.progress.phase("trying an export")
            output, search = self._config.output, definition.settings.search
            clear_rehearsals(output)
            rehearse(self.model, task, sites, search, self._config.export.format, output)
            settings = definition.settings.model_copy(update={"dtype": self.model.settled_dtype})
            self.stages.begin(definition.model_copy(update={"settings": settings, "notes": notes}))
            self._join()
        for name, rates in self.stages.require(ORIGINAL).scores.habits.items():
            log.info(
                "The original shows the behaviour on %.0f%% of the search prompts of %s", 100 * rates.marker_rate, name
            )
        for note in self._notes():
            log.warning("%s", note)

    def best(self) -> Trial | None:
        return select([record.trial for record in self._records()], self._config.goals)

    def planned_trials(self) -> int:
        return planned_trials(self._config.study, [record.trial for record in self._records()], self._config.goals)

    def saved(self) -> SavedStudy:
        return SavedStudy(self.progress.publish(), self.stages, self.inputs.judges)

    def export(self, best: Trial) -> None:
        """Unless it is there already, or on another worker's machine."""
        settings, shared = self._config.export, self._config.study.storage is not None
        name, study, manifest = f"{best.number}-{settings.format}", self.saved(), self._destination.intact()
        if not (manifest and _says_the_same(manifest, study, best) and (manifest.verification or not settings.verify)):
            if shared and self.trials.note(f"exported-{name}") not in (None, self._folder_id()):
                log.info("Another worker has exported trial %d; `deburr export` writes it here too", best.number)
                return
            self.progress.phase("exporting")
            manifest = export_trial(study, self.model, best, self._destination, settings.format, settings.verify)
        self._exported = best
        self.trials.note(f"verified-{name}", manifest.verification and manifest.verification.model_dump())
        if shared:
            self.trials.note(f"exported-{name}", self._folder_id())

    def fetch_edits(self) -> None:
        """So that any trial can be exported from this folder, with no database."""
        for record in self._records():
            if record.trial.edit:
                self.stages.artifacts.has(record.trial.edit)

    def _records(self) -> list[Record]:
        return self._trials.records() if self._trials else []

    def _join(self) -> None:
        output, earlier = self._config.output, earlier_result(self._config.output)
        self._trials = Trials(self._database, count_objectives(self._config.scorers))
        known = len(earlier.trials) if earlier else 0
        if len(self._records()) < known:
            raise InputError(
                f"{output / RESULT_FILE} lists {known} trials that the study's storage does not have. "
                "Restore its database or study.storage, or use another output."
            )
        self.stages.has_trials = bool(self._records())
        self._require_same_scorers()
        for judge in self.inputs.judges.values():
            judge.memory.keep_in(self.stages.artifacts.folder)

    def _require_same_scorers(self) -> None:
        """Their code may be mended until a trial has been scored by it."""
        now = {scorer.spec.label: scorer.code for scorer in self.inputs.scorers}
        before = self.trials.note("scorers") if self.stages.has_trials else now
        if before is None:
            own = format1.scorer_code(self.stages.artifacts)
            before = {name: [own[name], *code[1:]] for name, code in now.items()}
        views = ({f"the code of scorer {name}": code for name, code in side.items()} for side in (before, now))
        require_unchanged(next(views), next(views), self._config.output, self._config.study.storage is not None)
        self.trials.note("scorers", now)

    def _folder_id(self) -> str:
        """Tells this output folder from those of workers on other machines."""
        file = self._config.output / ".folder-id"
        if not file.exists():
            ownership.write(file, uuid.uuid4().hex.encode())
        return file.read_text()

    def _outcome(self) -> Result:
        config, records = self._config, self._records()
        original = self.stages.get(ORIGINAL) if self._trials else None
        trials, best = (
            [r.trial for r in records if r.trial.state != "failed"],
            select([r.trial for r in records], config.goals),
        )
        selected, front, planned = self._selected(best) if best else None, pareto_front(trials), self.planned_trials()
        return Result(
            model=config.model,
            phase="",
            planned_trials=planned,
            goal_rate=config.study.goal_rate if len(config.goals) > 1 else max(config.goals.values()),
            goals=config.goals,
            decoding=self.inputs.definition.settings.drawn,
            baseline=original and original.scores,
            trials=trials,
            failed=[record.trial for record in records if record.trial.state == "failed"],
            front=front,
            points={r.trial.number: Point(**r.point) for r in records if r.point and r.trial.number in front},
            selected=selected,
            verdict=selected and selected.holdout and selected.holdout.verdict,
            export=self._destination.name if best and best == self._exported else None,
            placement=config.loading.model_dump(include={"device_map", "max_memory"}, exclude_none=True),
            notes=list(self._notes()) if original else [],
            stopped_early=planned <= len(records) < config.study.trials,
            trial_seconds={record.trial.number: record.seconds for record in records},
        )

    def _selected(self, best: Trial) -> Selected:
        verified = self.trials.note(f"verified-{best.number}-{self._config.export.format}")
        return Selected(
            **dict(best),
            goal_met=not shortfall(best.rates, self._config.goals),
            holdout=self.stages.get(holdout_of(best.number)),
            verification=verified and Verification(**verified),
        )

    def _notes(self) -> Iterator[str]:
        baseline = self.stages.require(ORIGINAL).scores
        yield from self.stages.require(DEFINITION).notes
        for name, goal in self._config.goals.items():
            if (rate := baseline.habits[name].rate) <= goal:
                yield f"The base model already met the goal of {100 * goal:g}% for {name}, at {rate:.0%}."
        for name, rate in baseline.keep.items():
            if rate < self._config.keeps[name].min_rate:
                yield f"The original itself keeps {name} on only {rate:.0%} of its prompts, under its min_rate."


def _says_the_same(manifest: Manifest, study: SavedStudy, best: Trial) -> bool:
    """A new goal changes the card, even where the trial stays."""
    return (manifest.trial, manifest.habits, manifest.scale) == (best, study.habits, 1)
