"""The loop over trials."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from deburr.edit.live import Subject
from deburr.edit.projection import Edit
from deburr.edit.space import Params
from deburr.errors import NonFiniteError
from deburr.results import Trial
from deburr.study.race import Track
from deburr.study.racing import run_race
from deburr.study.sampling import Sampler
from deburr.study.stages import Stages, edit_of
from deburr.study.trials import Claim, Record, Trials

log = logging.getLogger(__name__)
_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class Searcher:
    sampler: Sampler
    track: Track
    edit: Callable[[Params], Edit]
    subject: Callable[[Edit], Subject]

    def run(
        self, trials: Trials, stages: Stages, budget: Callable[[], int], deadline: float, done: Callable[[int], None]
    ) -> None:
        while trials.unfinished(planned := budget()):
            if time.monotonic() >= deadline and trials.records():
                log.info("study.timeout is up; run the same command again for more trials")
                break
            with trials.claim(planned, self.sampler.propose, self.sampler.distributions) as claim:
                if claim is None:  # what is left depends on other workers' trials, and one of them may yet die
                    time.sleep(_WAIT_SECONDS)
                    continue
                record = self._trial(claim, stages)
                trials.finish(claim, record)
            log.info("Trial %d (%d of %d) %s", claim.number, claim.number + 1, planned, _outcome(record.trial))
            done(claim.number)
        self.track.evaluation.divergence.release()

    def _trial(self, claim: Claim, stages: Stages) -> Record:
        started, stage = time.monotonic(), edit_of(claim.number)
        try:
            record = run_race(self.track, claim, self.subject(stages.once(stage, lambda: self.edit(claim.params))))
        except NonFiniteError as error:
            record = Record(Trial(number=claim.number, state="failed", params=claim.params, reason=str(error)))
        trial = record.trial.model_copy(update={"edit": stage.file})
        return replace(record, trial=trial, seconds=round(time.monotonic() - started, 3))


def _outcome(trial: Trial) -> str:
    if trial.state != "complete":
        return f"{trial.state}: {trial.reason}"
    rates = ", ".join(f"{name if len(trial.rates) > 1 else 'rate'} {rate:.0%}" for name, rate in trial.rates.items())
    remarks = [*(f"breaks {name}" for name in trial.broken), *trial.flags]
    return f"{rates}, KL {trial.kl:.4f}" + f" ({'; '.join(remarks)})" * bool(remarks)
