"""`deburr run`, from top to bottom. Each stage is computed once; a resumed run reads it back."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from torch import Tensor

from deburr.config import Config, Search, Study
from deburr.data.encoded import Prompt, tokens_of
from deburr.edit.directions import Directions, find_directions
from deburr.edit.space import Space
from deburr.habits.habit import Habit, Task
from deburr.measure.baseline import measure_original
from deburr.measure.evaluation import Evaluation
from deburr.measure.passages import Probes
from deburr.measure.scorers import Scorer
from deburr.measure.variation import Variation
from deburr.observer import Observer
from deburr.pipeline.fitting import Fits
from deburr.pipeline.model import Model
from deburr.pipeline.reporting import report
from deburr.pipeline.worker import Worker
from deburr.results import FINISHED, OUT_OF_TIME, Result
from deburr.study.race import Track
from deburr.study.sampling import Sampler, count_objectives
from deburr.study.search import Searcher
from deburr.study.stages import FIT, ORIGINAL, PROBES, PROMPTS, SITES, directions_of, holdout_of

_DIRECTION_PROMPTS = 1000  # per set: more no longer moves a mean, and residuals are large


def run(config: Config, observer: Observer | None = None) -> Result:
    """Starts the study in `config.output`, or resumes it, or joins it as one more worker."""
    deadline = time.monotonic() + (math.inf if config.study.timeout is None else config.study.timeout)
    with closing(Worker(config, observer or Observer())) as worker:
        model, stages, once, budget = worker.model, worker.stages, worker.stages.once, worker.planned_trials

        with worker.turn("prepare"):
            inputs, scorers, settings = worker.inputs, worker.inputs.scorers, worker.inputs.definition.settings
            prompts = once(PROMPTS, lambda: inputs.prompts(model))
            model.restyle(inputs.definition.style(prompts))
            task = inputs.task(prompts)
            sites = once(SITES, lambda: model.sites(must_merge=config.export.format == "merged"))
            original = once(ORIGINAL, lambda: measure_original(model.jittered(settings.search), task, scorers))
            worker.begin(task, sites)
            directions = [
                once(directions_of(number), partial(_directions, model, habit, task, settings.search))
                for number, habit in enumerate(task.targets)
            ]
            fits = Fits(model, task, Space(settings.search, sites, directions), original, stages)
            space = Space(settings.search, sites, directions, once(FIT, fits.first))

        if worker.trials.unfinished(budget()):
            worker.progress.phase("searching")
            searcher = _searcher(fits, space, once(PROBES, lambda: _probes(fits)), scorers, config.study)
            searcher.run(worker.trials, stages, budget, deadline, worker.progress.trial_done)
            del searcher  # it holds the model, which must make room for the export
        fits.release()

        with worker.turn("finish"):
            worker.fetch_edits()
            if best := worker.best():
                study = worker.saved()
                once(holdout_of(best.number), lambda: study.holdout(best, model, study.examiner(model, scorers)))
                worker.export(best)
            result = worker.progress.phase(OUT_OF_TIME if worker.trials.unfinished(budget()) else FINISHED)
            report(config.output)
        return result


def _directions(model: Model, habit: Habit, task: Task, search: Search) -> Directions:
    def residuals(prompts: list[Prompt]) -> Tensor:
        return model.engine.residuals(tokens_of(prompts[:: -(-len(prompts) // _DIRECTION_PROMPTS)]))

    shown, neutral = residuals(habit.prompts.fit), residuals(task.neutral.fit)
    return find_directions(shown, neutral, search.rank, search.orthogonalize, search.winsorize)


def _probes(fits: Fits) -> dict[str, Probes]:
    variation = Variation(fits.model.engine, fits.task, "search")
    return {habit.name: variation.probes(habit, fits.original.asking.get(habit.name)) for habit in fits.task.targets}


def _searcher(fits: Fits, space: Space, probes: dict[str, Probes], scorers: Sequence[Scorer], study: Study) -> Searcher:
    model, task, original = fits.model, fits.task, fits.original
    objectives = count_objectives([scorer.spec for scorer in scorers])
    sampler = Sampler(space, task.conditions.decoding.seed, task.goals, objectives, study.refits)
    evaluation = Evaluation(model.engine, task, "search", scorers, original.passages)
    track = Track(evaluation, original, probes, space.fit.taught if space.fit else {}, study.racing)
    return Searcher(sampler, track, partial(fits.edit, space), model.subject)
