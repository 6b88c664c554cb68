"""The loop over trials."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from deburr.config import Config
from deburr.errors import NonFiniteError
from deburr.evaluation import Evaluation
from deburr.pipeline.progress import Progress
from deburr.pipeline.stored import StoredStudy
from deburr.pipeline.workshop import Workshop
from deburr.results import Trial
from deburr.scorers.plugins import Plugin
from deburr.study.racing import Racer
from deburr.study.sampling import Sampler
from deburr.study.store import Record, Store

log = logging.getLogger(__name__)
_WAIT_SECONDS = 0.5


def count_objectives(config: Config) -> int:
    return 2 + sum(scorer.role == "objective" for scorer in config.scorers)


def search(
    workshop: Workshop,
    config: Config,
    plugins: Sequence[Plugin],
    study: StoredStudy,
    store: Store,
    progress: Progress,
    deadline: float,
) -> bool:
    """Returns whether the budget of trials is spent, as opposed to the time."""
    space, budget = study.space, config.study.trials
    evaluation = Evaluation(workshop.engine, config, study.prompts, "search", plugins, study.passages)
    racer = Racer(evaluation, study.marked_prompts, study.margin_probe, surveys=len(space.first_trials()))
    sampler = Sampler(space, config.seed, config.study.goal_rate, count_objectives(config))
    while store.unfinished(budget):
        if time.monotonic() >= deadline and store.records():
            log.info("study.timeout is up; run the same command again for more trials")
            return False
        with store.claim(budget, sampler.propose, sampler.distributions) as claim:
            if claim is None:  # other workers hold the last trials, and one of them may yet die
                time.sleep(_WAIT_SECONDS)
                continue
            started = time.monotonic()
            try:
                record = racer.run(claim, workshop.subject(space.edit(claim.params, workshop.matrices)))
            except NonFiniteError as error:
                record = Record(Trial(number=claim.number, state="failed", params=claim.params, reason=str(error)))
            store.finish(claim, replace(record, seconds=round(time.monotonic() - started, 3)))
        trial = record.trial
        outcome = f"{trial.state}: {trial.reason}" if trial.reason else f"rate {trial.rate:.0%}, KL {trial.kl:.4f}"
        broken = f" (breaks {', '.join(trial.broken)})" if trial.state == "complete" and trial.broken else ""
        log.info("Trial %d (%d of %d) %s%s", trial.number, trial.number + 1, budget, outcome, broken)
        progress.trial_done(trial.number)
    evaluation.divergence.release()
    return True
