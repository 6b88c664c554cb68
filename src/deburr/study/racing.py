"""Scores one trial, cheapest evidence first, and abandons it once it cannot be selected.

Every decision rests on a fixed set of prompts and on stored trials, never on what happened to finish first, so a
study's trials do not depend on batching or on restarts.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from deburr.edit import Subject
from deburr.evaluation import Evaluation
from deburr.results import Trial, select
from deburr.scorers.behaviour import MARKED, Outcome
from deburr.scorers.spans import MarginProbe, margin
from deburr.study.store import Claim, Record

_FIRST_KL_PROMPTS, _SECOND_KL_PROMPTS = 12, 36
_WORTHWHILE = 0.97  # of the rival's KL: a smaller gain is within the noise of the prompts chosen
_DEARER = 0.93  # each trial that paid for its replies and still lost to the rival raises the bar by this
_DOUBT = 1.0  # standard errors given to the trial
_TELLING_PROMPTS, _TELLING_TOKENS = 16, 16
_MARGIN_KEPT = 0.9
_MARGIN_GOAL = 0.1  # a user who accepts more than this is not asking for the habit to be gone
MARGIN = "margin"


class _Abandoned(Exception):
    pass


class Racer:
    def __init__(self, evaluation: Evaluation, marked: Sequence[int], probe: MarginProbe | None, surveys: int) -> None:
        """The original shows the behaviour on the `marked` prompts. The first `surveys` trials run in full."""
        self.evaluation, self.marked, self.probe, self.surveys = evaluation, marked, probe, surveys
        self.earlier_replies: list[deque[list[int]]] = [deque(maxlen=3) for _ in evaluation.target]

    def run(self, claim: Claim, subject: Subject) -> Record:
        race = _Race(self, claim, subject)
        try:
            return race.finish()
        except _Abandoned as reason:
            return race.abandoned(str(reason))


class _Race:
    def __init__(self, racer: Racer, claim: Claim, subject: Subject) -> None:
        self._racer, self._claim, self._subject = racer, claim, subject
        self._evaluation, config = racer.evaluation, racer.evaluation.config
        self._goal, self._total = config.study.goal_rate, len(racer.evaluation.target)
        self._objectives = [plugin.spec for plugin in self._evaluation.plugins if plugin.spec.role == "objective"]
        # Nothing is known of a custom objective until the end, so any trial might be on the front.
        self._racing = config.study.racing and claim.number >= racer.surveys and not self._objectives
        best = select([record.trial for record in claim.earlier], self._goal) if self._racing else None
        self._rival = next((record for record in claim.earlier if record.trial is best), None)
        self._rival_rate, self._rival_kl = best.objectives[:2] if best else (1.0, 0.0)
        self._allowed = math.floor(max(self._goal, self._rival_rate) * self._total + 1e-9)
        # What the sampler is told if the trial is abandoned: the rival's scores, until something is measured.
        self._rate, self._kl = max(self._goal, self._rival_rate), self._rival_kl
        self._constraints: dict[str, float] = {}
        self._margin_checked = self._replied = False
        losses = sum(
            record.replied
            for record in claim.earlier
            if best and record.trial.number > best.number and record.trial.state == "abandoned"
        )
        self._bar = _WORTHWHILE * _DEARER**losses
        self._measured: dict[int, np.ndarray] = {}  # KL by neutral prompt

    @property
    def _divergences(self) -> list[np.ndarray]:
        return [self._measured[index] for index in sorted(self._measured)]

    def finish(self) -> Record:
        evaluation, subject = self._evaluation, self._subject
        shortfall = self._margin_shortfall()
        if shortfall > 0 and self._rival is not None:
            self._abandon_thin(shortfall)
        self._measure_kl(_FIRST_KL_PROMPTS)
        if self._rival is not None:
            self._try_telling_prompts()
        self._measure_kl(_SECOND_KL_PROMPTS)
        self._measure_kl(len(evaluation.divergence.passages))
        keep = evaluation.keep_rates(subject)
        self._constraints = {name: table.min_rate - keep[name] for name, table in evaluation.config.keeps.items()}
        if self._racing and any(violation > 0 for violation in self._constraints.values()):
            raise _Abandoned("breaks a [[keep]] table")
        outcomes = self._replies()
        scores = evaluation.scores(subject, outcomes, self._divergences, keep)
        self._rate = scores.rate
        if shortfall > 0 and scores.rate <= self._goal:
            self._abandon_thin(shortfall)
        for plugin in evaluation.plugins:
            if plugin.spec.role == "constraint":
                self._constraints[plugin.spec.label] = plugin.violation(scores.scores[plugin.spec.label])
        custom = [scores.scores[spec.label] * (-1 if spec.direction == "maximize" else 1) for spec in self._objectives]
        trial = self._trial("complete", [scores.rate, scores.kl, *custom])
        trial = trial.model_copy(update={name: value for name, value in scores if name in Trial.model_fields})
        failed = [index for index, outcome in enumerate(outcomes) if outcome.failure]
        return Record(trial, prompt_kls=[float(row.mean()) for row in self._divergences], failed_prompts=failed)

    def abandoned(self, reason: str) -> Record:
        trial = self._trial("abandoned", [] if self._objectives else [self._rate, self._kl])
        return Record(trial.model_copy(update={"reason": reason}), replied=self._replied)

    def _trial(self, state: str, objectives: list[float]) -> Trial:
        claim = self._claim
        fields = {"number": claim.number, "params": claim.params, "constraints": self._constraints}
        return Trial.model_validate(fields | {"state": state, "objectives": objectives})

    def _margin_shortfall(self) -> float:
        probe, earlier = self._racer.probe, self._claim.earlier
        # If the fitted edit breaks a constraint, a weaker one is the only way to respect it.
        must_weaken = bool(earlier) and earlier[0].trial.number == 0 and not earlier[0].trial.eligible
        if probe is None or self._goal > _MARGIN_GOAL or must_weaken:
            return 0.0
        self._margin_checked = True
        return _MARGIN_KEPT - margin(self._subject, probe.spans) / max(probe.fitted, 1e-9)

    def _abandon_thin(self, shortfall: float) -> NoReturn:
        self._constraints = self._constraints | {MARGIN: shortfall}
        raise _Abandoned("too thin a margin to carry over to other prompts")

    def _measure_kl(self, count: int) -> None:
        divergence = self._evaluation.divergence
        total = len(divergence.passages)
        # Spread over the file, whose first lines may all be alike.
        order = np.random.default_rng(0).permutation(total)
        fresh = order[len(self._measured) : count].tolist()
        self._measured.update(zip(fresh, divergence.measure(self._subject, fresh)))
        own = np.array([row.mean() for row in self._divergences])
        self._kl = float(own.mean())
        if self._rival is None:
            return
        rival = np.array(self._rival.prompt_kls)[sorted(self._measured)]
        ratio, error = _ratio(own, rival, total)
        self._kl = ratio * self._rival_kl if len(own) < total and rival.any() else self._kl
        if self._rival_rate <= self._goal and ratio - _DOUBT * error > self._bar:
            raise _Abandoned(f"no worthwhile gain in KL over trial {self._rival.trial.number}")

    def _try_telling_prompts(self) -> None:
        """The opening of the replies that failed most often so far."""
        if self._allowed >= _TELLING_PROMPTS // 2 or self._margin_checked:  # the margin looks at the same phrases
            return
        failures = Counter(self._racer.marked)
        failures.update(index for record in self._claim.earlier for index in record.failed_prompts)
        prompts = [self._evaluation.target[index] for index, _ in failures.most_common(_TELLING_PROMPTS)]
        tokens = min(_TELLING_TOKENS, self._evaluation.config.max_new_tokens)
        outcomes = self._evaluation.behaviour.sample(self._subject, prompts, tokens, key="telling prompts")
        marked = sum(outcome.failure == MARKED and outcome.reply.finish != "length" for outcome in outcomes)
        if marked > self._allowed:
            self._abandon_failing(marked / len(prompts) * len(self._racer.marked) / self._total)

    def _replies(self) -> list[Outcome]:
        earlier, failures, self._replied = self._racer.earlier_replies, 0, True

        def count(index: int, outcome: Outcome) -> None:
            nonlocal failures
            earlier[index].append(outcome.reply.tokens)
            failures += outcome.failure is not None
            if failures > self._allowed:
                self._abandon_failing(0.0)

        outcomes = self._evaluation.replies(self._subject, [list(replies) for replies in earlier], count)
        for check in (list, self._evaluation.checked_for_nonsense):
            outcomes = check(outcomes)
            if (failed := sum(outcome.failure is not None for outcome in outcomes)) > self._allowed:
                self._abandon_failing(failed / self._total)
        return outcomes

    def _abandon_failing(self, estimate: float) -> NoReturn:
        self._rate = max(estimate, (self._allowed + 1) / self._total)
        raise _Abandoned(f"more than {self._allowed} replies fail")


def _ratio(own: np.ndarray, rival: np.ndarray, total: int) -> tuple[float, float]:
    """The ratio of two trials' KL, estimated on the same sample of `total` prompts, and its standard error."""
    if not rival.any():
        return (math.inf if own.any() else 1.0), 0.0
    ratio, count = float(own.sum() / rival.sum()), len(own)
    spread = float((own - ratio * rival).std(ddof=1)) if count > 1 else 0.0
    return ratio, spread / float(rival.mean()) * math.sqrt((1 - count / total) / count)
