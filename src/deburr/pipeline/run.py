"""`deburr run`, from top to bottom. Each stage is computed once; a resumed run reads it back."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from torch import Tensor

from deburr.config import Config, Search
from deburr.data.encoded import Prompt, tokens_of
from deburr.edit.directions import Directions, find_directions
from deburr.edit.projection import Edit
from deburr.edit.space import Fit, Params, Space
from deburr.fit.fitter import Fitter
from deburr.habits.habit import Habit, Task
from deburr.measure.baseline import measure_original
from deburr.measure.evaluation import Evaluation
from deburr.measure.holdout import score_holdout
from deburr.measure.passages import Original
from deburr.measure.scorers import Scorer
from deburr.observer import Observer
from deburr.pipeline.model import Model
from deburr.pipeline.reporting import report
from deburr.pipeline.worker import Worker
from deburr.results import FINISHED, OUT_OF_TIME, Holdout, Result, Trial
from deburr.study.racing import Track
from deburr.study.sampling import Sampler, count_objectives
from deburr.study.search import Searcher
from deburr.study.stages import FIT, ORIGINAL, PROMPTS, SITES, Stages, directions_of, fit_round, holdout_of

_DIRECTION_PROMPTS = 1000  # per set: more no longer moves a mean, and residuals are large


def run(config: Config, observer: Observer | None = None) -> Result:
    """Starts the study in `config.output`, or resumes it, or joins it as one more worker."""
    deadline = time.monotonic() + (math.inf if config.study.timeout is None else config.study.timeout)
    with closing(Worker(config, observer or Observer())) as worker:
        model, stages, once, budget = worker.model, worker.stages, worker.stages.once, config.study.trials

        with worker.turn("prepare"):
            inputs, scorers, settings = worker.inputs, worker.inputs.scorers, worker.inputs.definition.settings
            prompts = once(PROMPTS, lambda: inputs.prompts(model.engine))
            task = inputs.definition.task(prompts, config.goals)
            sites = once(SITES, lambda: model.sites(must_merge=config.export.format == "merged"))
            original = once(ORIGINAL, lambda: measure_original(model.engine, task, scorers))
            worker.begin()
            directions = [
                once(directions_of(number), partial(_directions, model, habit, task, settings.search))
                for number, habit in enumerate(task.targets)
            ]
            unfitted = Space(settings.search, sites, directions)
            fit = once(FIT, lambda: _fit(model, task, unfitted, original, stages))

        if worker.trials.unfinished(budget):
            worker.progress.phase("searching")
            space = Space(settings.search, sites, directions, fit)
            _searcher(model, task, space, original, scorers, config.study.racing).run(
                worker.trials, stages, budget, deadline, worker.progress.trial_done
            )

        with worker.turn("finish"):
            worker.fetch_edits()
            if best := worker.best():
                edit = worker.saved().edit(best, model)
                once(holdout_of(best.number), lambda: _holdout(model, task, original, edit, scorers, best))
                worker.export(best)
            result = worker.progress.phase(OUT_OF_TIME if worker.trials.unfinished(budget) else FINISHED)
            report(config.output)
        return result


def _directions(model: Model, habit: Habit, task: Task, search: Search) -> Directions:
    def residuals(prompts: list[Prompt]) -> Tensor:
        return model.engine.residuals(tokens_of(prompts[:: -(-len(prompts) // _DIRECTION_PROMPTS)]))

    shown, neutral = residuals(habit.prompts.fit), residuals(task.neutral.fit)
    return find_directions(shown, neutral, search.rank, search.orthogonalize, search.winsorize)


def _fit(model: Model, task: Task, space: Space, original: Original, stages: Stages) -> Fit | None:
    if space.settings.method == "curve":
        return None
    fitter, state = Fitter(model.engine, model.writers, space, task, original), None
    for number in range(fitter.rounds):
        state = stages.once(fit_round(number, fitter.rounds), partial(fitter.run_round, number, state))
    assert state is not None
    return fitter.finish(state)


def _searcher(
    model: Model,
    task: Task,
    space: Space,
    original: Original,
    scorers: Sequence[Scorer],
    racing: bool,
) -> Searcher:
    def edit(params: Params) -> Edit:
        found = space.edit(params)
        return found.preserving_norms(model.matrices) if space.settings.preserve_norms else found

    sampler = Sampler(space, task.conditions.decoding.seed, task.goals, count_objectives([one.spec for one in scorers]))
    evaluation = Evaluation(model.engine, task, "search", scorers, original.passages)
    unraced = len(space.first_trials()) if racing else math.inf
    return Searcher(sampler, Track(evaluation, original, space.fit, unraced), edit, model.subject)


def _holdout(
    model: Model, task: Task, original: Original, edit: Edit, scorers: Sequence[Scorer], trial: Trial
) -> Holdout:
    return score_holdout(model.engine, model.subject(edit), task, original.asking, scorers, trial)
