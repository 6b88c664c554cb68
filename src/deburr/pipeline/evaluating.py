"""`deburr evaluate` and `deburr compare`: checkpoints and trials on the holdout."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from deburr.config import Config
from deburr.edit.live import Subject
from deburr.errors import InputError
from deburr.export.folder import Destination
from deburr.export.manifest import MANIFEST_FILE
from deburr.measure.evaluation import Evaluation
from deburr.measure.holdout import Examiner
from deburr.measure.requests import find_asking
from deburr.measure.tasks import Tasks
from deburr.model.source import ModelSource
from deburr.pipeline.inputs import Inputs
from deburr.pipeline.model import Model
from deburr.pipeline.reporting import report
from deburr.pipeline.saved import SavedStudy
from deburr.results import Holdout, TaskScore, latest
from deburr.study.output import earlier_result
from deburr.study.stages import holdout_of

log = logging.getLogger(__name__)


def evaluate(config: Config, candidate: str, tasks: Tasks | None = None) -> tuple[Holdout, list[TaskScore]]:
    """Scores another checkpoint on the holdout, against the config's model. Both are loaded at once."""
    inputs, source = Inputs.read(config), ModelSource.find(candidate)
    model = inputs.model()
    prompts = inputs.prompts(model)
    original, other = model.engine, model.other(source).engine
    if (
        other.tokenizer.get_vocab() != original.tokenizer.get_vocab()
        or other.footprint.per_logits_row != original.footprint.per_logits_row
    ):
        raise InputError(f"model {candidate} has another vocabulary than {config.model}, so they cannot be compared")
    task = inputs.task(prompts)
    evaluation = Evaluation(original, task, "search")
    asking = {
        h.name: find_asking(original, task, h, evaluation.draw(Subject(original), h, whole=True)) for h in task.targets
    }
    holdout = Examiner(original, task, asking, inputs.scorers).score(Subject(other))
    if scores := tasks.compare(original, other) if tasks else []:
        _publish(scores, model, source, config.output)
    return holdout.model_copy(update={"warnings": inputs.sets.notes + holdout.warnings}), scores


def compare(
    output: Path,
    numbers: Sequence[int],
    model_name: str | None = None,
    trust_remote_code: bool = False,
    config: Config | None = None,
) -> dict[int, Holdout]:
    """Each trial's holdout. It is stored with the study, unless the user's scorers would be missing from it."""
    study = SavedStudy.read(output, config)
    trials, model = [study.result.trial(number) for number in numbers], study.model(model_name, trust_remote_code)
    examiner, holdouts = cache(partial(study.examiner, model)), {}
    for trial in trials:
        stage, score = holdout_of(trial.number), lambda trial=trial: study.holdout(trial, model, examiner())
        found = study.stages.get(stage) if study.definition.scorers else study.stages.once(stage, score)
        holdouts[trial.number] = found if found and found.verdict else score()
    return holdouts


def _publish(scores: list[TaskScore], model: Model, candidate: ModelSource, output: Path) -> None:
    """Puts the scores on the card of an export of this model, and in the report of the study that it came from."""
    if candidate.revision is not None or not (candidate.folder / MANIFEST_FILE).is_file():
        return
    weights = "sha256:" + model.source.weights_digest()
    export = Destination(
        candidate.folder, model.source, lambda one: one.base_weights == weights, model.unquantised_writers
    )
    try:
        manifest = export.intact()
    except InputError as error:
        log.warning("The task scores are not added to the card: %s", error)
        return
    if manifest is None:
        log.warning("The task scores are not added to the card: export the trial again first")
        return
    export.amend(manifest.model_copy(update={"tasks": latest([*manifest.tasks, *scores])}))
    log.info("Added the task scores to the card in %s", candidate.name)
    if (result := earlier_result(output)) and manifest.trial in result.trials and manifest.scale == 1:
        SavedStudy.read(output).add_task_scores(manifest.trial.number, scores)
        log.info("Added them to %s", report(output))
