"""`deburr run`: start or resume a study, export the selected trial, write the report."""

import logging
import math
import time
import uuid
from contextlib import closing
from pathlib import Path

from deburr.config import Config
from deburr.evaluation import Evaluation
from deburr.export.folder import intact_export, require_ours
from deburr.export.lora import require_adapter_possible
from deburr.files import make_folder, require_creatable, write_atomically
from deburr.observer import Observer
from deburr.pipeline import stored as names
from deburr.pipeline.exporting import export_trial
from deburr.pipeline.inputs import Inputs
from deburr.pipeline.preparation import prepare
from deburr.pipeline.progress import Progress
from deburr.pipeline.reporting import write_report
from deburr.pipeline.searching import count_objectives, search
from deburr.pipeline.stored import StoredStudy
from deburr.pipeline.workshop import Workshop, require_prompts_fit
from deburr.results import Result, Trial, Verification, select
from deburr.study.artifacts import Artifacts
from deburr.study.store import Store

log = logging.getLogger(__name__)


def export_folder(config: Config) -> Path:
    return config.output / ("model" if config.export.format == "merged" else "adapter")


def run(config: Config, observer: Observer | None = None) -> Result:
    """Starts the study in `config.output`, or resumes it, or joins it as one more worker."""
    deadline = time.monotonic() + (math.inf if config.study.timeout is None else config.study.timeout)
    require_creatable(config.output)
    inputs = None
    if config.study.storage is None and not Artifacts(config.output).folder.exists():
        inputs = _checked(Inputs.read(config))  # bad input for a new study leaves no folder behind
    make_folder(config.output)
    with closing(Store(config.output, config.study)) as store:
        stored = store.artifacts.get(names.DEFINITION)
        inputs = inputs or (Inputs.read(config, stored) if stored else _checked(Inputs.read(config)))
        return _Run(inputs, inputs.require_same_as(stored) if stored else config, store, observer or Observer()).go(
            deadline
        )


def _checked(inputs: Inputs) -> Inputs:
    require_ours(export_folder(inputs.config), inputs.source)
    if inputs.config.export.format == "lora":
        require_adapter_possible(inputs.source)
    require_prompts_fit(inputs.config, inputs.source, inputs.sets or {})
    return inputs


class _Run:
    def __init__(self, inputs: Inputs, config: Config, store: Store, observer: Observer) -> None:
        self.inputs, self.config, self.store = inputs, config, store
        self.study = StoredStudy(store.artifacts)
        self.progress = Progress(config, store, self.study, observer)
        self.loaded: list[Workshop] = []

    def go(self, deadline: float) -> Result:
        config, progress = self.config, self.progress
        require_ours(export_folder(config), self.inputs.source)
        self._prepare()
        progress.phase("searching")
        spent = search(self.loaded[0], self.config, self.inputs.plugins, self.study, self.store, progress, deadline)
        with self.store.database.lock("finish"):
            best = select([record.trial for record in self.store.records()], config.study.goal_rate)
            if best is not None:
                self._score_holdout(best)
                self._export(best)
            progress.phase("finished" if spent else "out of time")
            write_report(config.output)
        return progress.publish()

    def _prepare(self) -> None:
        config, store, progress = self.config, self.store, self.progress
        if store.artifacts.get(names.DEFINITION) is not None or (progress.earlier and progress.earlier.trials):
            self._join()
        progress.phase("loading the model")
        self.loaded.append(Workshop.load(self.config, self.inputs.source, progress.batch))
        with store.database.lock("prepare"):
            stored = store.artifacts.get(names.DEFINITION)
            if stored is not None and not progress.started:  # another worker began the study meanwhile
                self.inputs.require_same_as(stored, self.loaded[0].dtype)
            prepare(self.loaded[0], self.inputs, config, self.study, self._preparing)
        self._join()
        self.config = self.config.model_copy(update={"dtype": self.loaded[0].dtype})
        log.info(
            "The original shows the behaviour on %.0f%% of the search prompts", 100 * self.study.baseline.marker_rate
        )
        for note in progress.publish().notes:
            log.warning("%s", note)

    def _preparing(self, phase: str) -> None:
        if self.store.artifacts.get(names.DEFINITION) is not None:
            self._join()
        self.progress.phase(phase)

    def _join(self) -> None:
        if self.progress.started:
            return
        self.store.artifacts.require(names.DEFINITION)
        self.store.open(count_objectives(self.config))
        if self.store.records():  # these values are what its trials mean, so they are never computed again
            for name in (names.PROMPTS, names.BASELINE, names.WRITERS, names.DIRECTIONS, names.FIT):
                self.store.artifacts.require(name)
        self.progress.start()

    def _score_holdout(self, best: Trial) -> None:
        if self.study.holdout(best.number) is None:
            self.progress.phase("scoring the holdout")
            workshop = self.loaded[0]
            evaluation = Evaluation(workshop.engine, self.config, self.study.prompts, "holdout", self.inputs.plugins)
            subject = workshop.subject(self.study.space.edit(best.params, workshop.matrices))
            self.store.artifacts.put(names.holdout_name(best.number), evaluation.in_depth(subject, best).model_dump())

    def _export(self, best: Trial) -> None:
        config, folder, settings = self.config, export_folder(self.config), self.config.export
        exported = f"{best.number}-{settings.format}"
        present = intact_export(folder)
        if present is not None and (present.trial, present.base_weights) == (best, self.study.weights):
            if present.verification is not None or not settings.verify:
                self._announce(exported, present.verification)
                return
        elif config.study.storage and self.store.note(f"exported-{exported}") not in (None, self._folder_id()):
            log.info("Another worker has exported trial %d; `deburr export` writes it here too", best.number)
            return
        self.progress.phase("exporting")
        manifest = export_trial(
            self.study, config, self.inputs.source, best, folder, settings.format, settings.verify, self.loaded
        )
        self._announce(exported, manifest.verification)

    def _announce(self, exported: str, verification: Verification | None) -> None:
        self.store.note(f"verified-{exported}", verification and verification.model_dump())
        if self.config.study.storage:
            self.store.note(f"exported-{exported}", self._folder_id())

    def _folder_id(self) -> str:
        """Tells this output folder from those of workers on other machines."""
        file = self.config.output / ".folder-id"
        if not file.exists():
            write_atomically(file, uuid.uuid4().hex.encode())
        return file.read_text()
