"""Scores one trial, cheapest evidence first, and abandons it once it cannot be selected.

Every decision rests on a fixed set of prompts and on stored trials, never on what happened to finish first, so a
study's trials do not depend on batching or on restarts.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from deburr.changes import LOOPS
from deburr.data.encoded import tokens_of
from deburr.edit.live import Subject
from deburr.edit.space import Fit
from deburr.habits.habit import Habit
from deburr.measure.comparison import Comparison
from deburr.measure.evaluation import Evaluation
from deburr.measure.passages import Original, Phrase
from deburr.measure.replies import MARKED, Outcome, with_copies_failed
from deburr.measure.slips import margin
from deburr.results import Scores, Trial, select, shortfall
from deburr.study.trials import Claim, Record

_WORTHWHILE = 0.97  # of the rival's KL: a smaller gain is within the noise of the prompts chosen
_DEARER = 0.93  # each trial that paid for its replies and still lost to the rival raises the bar by this
_DOUBT = 1.0  # standard errors given to the trial
_TELLING_PROMPTS, _TELLING_TOKENS = 16, 16
_MARGIN_KEPT, _TAUGHT_KEPT = 0.9, 0.97
_MARGIN_GOAL = 0.1  # a user who accepts more than this is not asking for the habit to be gone
_FLAGGED_TRIES = 8
MARGIN = "margin"


@dataclass(frozen=True)
class Track:
    """What all of a study's races have in common."""

    evaluation: Evaluation
    original: Original
    fit: Fit | None
    unraced: float  # so many first trials run in full
    # Earlier trials' replies, by habit and prompt. As guesses they save time, and change nothing.
    drafts: dict[tuple[str, int], deque[list[int]]] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=3))
    )


@dataclass(frozen=True)
class Race:
    track: Track
    subject: Subject
    earlier: Sequence[Record]
    racing: bool
    rival: Record | None  # the trial that would be selected so far

    @property
    def evaluation(self) -> Evaluation:
        return self.track.evaluation

    @property
    def slack(self) -> float:
        """How far over its goal a habit may be, and the trial still win."""
        return 1.0 if self.rival is None else shortfall(self.rival.rates, self.evaluation.task.goals)

    @property
    def only_kl_can_win(self) -> bool:
        """A rival with side effects can be beaten at any KL, but when many have them, so will the rest."""
        if self.rival is None or self.slack:
            return False
        goals = self.evaluation.task.goals
        flagged = sum(bool(one.trial.flags) and not shortfall(one.rates, goals) for one in self.earlier)
        return not self.rival.trial.flags or flagged >= _FLAGGED_TRIES

    def allowed(self, habit: Habit) -> int:
        return math.floor((habit.goal + self.slack) * len(habit.prompts.search) + 1e-9)

    @property
    def probed(self) -> list[Habit]:
        """The habits whose margin is checked. If the fitted edit breaks a constraint, a weaker one must be allowed."""
        if self.earlier and self.earlier[0].trial.number == 0 and not self.earlier[0].trial.eligible:
            return []
        return [
            h
            for h in self.evaluation.task.targets
            if self.track.fit and h.name in self.track.fit.margins and h.goal <= _MARGIN_GOAL
        ]


@dataclass(frozen=True)
class Evidence:
    """What is known of a trial. Rates and KL start as the rival's, which is what the sampler hears if it ends early."""

    rates: Mapping[str, float]
    kl: float
    thinness: float = 0.0  # positive if its margin is too thin
    divergences: Mapping[int, np.ndarray] = field(default_factory=dict)  # by neutral prompt
    keep: dict[str, float] = field(default_factory=dict)
    constraints: dict[str, float] = field(default_factory=dict)
    outcomes: Mapping[str, list[Outcome]] = field(default_factory=dict)
    replied: bool = False
    scores: Scores | None = None
    flags: list[str] = field(default_factory=list)

    @property
    def prompt_kls(self) -> list[np.ndarray]:
        return [self.divergences[index] for index in sorted(self.divergences)]


@dataclass(frozen=True)
class Decision:
    evidence: Evidence
    abandon: str | None = None  # the reason


def _margin(race: Race, known: Evidence) -> Decision:
    """The gentlest edit that passes the search prompts fails on others, and forgets what to say instead."""
    fit, thinness = race.track.fit, 0.0
    for habit in race.probed:
        assert fit is not None
        share = margin(race.subject, race.track.original.slips[habit.name]) / max(fit.margins[habit.name], 1e-9)
        thinness = max(thinness, _MARGIN_KEPT - share)
        if (taught := fit.taught.get(habit.name)) and taught.after < taught.before:
            gain = taught.before - margin(race.subject, [Phrase(*phrase) for phrase in taught.phrases])
            thinness = max(thinness, _TAUGHT_KEPT - gain / (taught.before - taught.after))
    known = replace(known, thinness=thinness)
    return _unless_thin(known) if race.rival is not None else Decision(known)


def _kl(count: int | None, race: Race, known: Evidence) -> Decision:
    divergence, rival = race.evaluation.divergence, race.rival
    total = len(divergence.passages)
    # Spread over the file, whose first lines may all be alike.
    fresh = np.random.default_rng(0).permutation(total)[len(known.divergences) : count].tolist()
    known = replace(
        known, divergences={**known.divergences, **dict(zip(fresh, divergence.measure(race.subject, fresh)))}
    )
    own = np.array([row.mean() for row in known.prompt_kls])
    known = replace(known, kl=float(own.mean()))
    if rival is None:
        return Decision(known)
    theirs = np.array(rival.prompt_kls)[sorted(known.divergences)]
    ratio, error = _ratio(own, theirs, total)
    if len(own) < total and theirs.any():
        known = replace(known, kl=ratio * rival.trial.objectives[1])
    later = (record for record in race.earlier if record.trial.number > rival.trial.number)
    bar = _WORTHWHILE * _DEARER ** sum(record.replied and record.trial.state == "abandoned" for record in later)
    hopeless = race.only_kl_can_win and ratio - _DOUBT * error > bar
    return Decision(known, f"no worthwhile gain in KL over trial {rival.trial.number}" if hopeless else None)


def _telling_prompts(race: Race, known: Evidence) -> Decision:
    """The opening of the replies that failed most often so far. A margin has looked at the same phrases."""
    evaluation = race.evaluation
    for habit in evaluation.task.targets:
        if race.rival is None or race.allowed(habit) >= _TELLING_PROMPTS // 2 or habit in race.probed:
            continue
        shown = race.track.original.marked[habit.name]
        failures = Counter(shown)
        failures.update(index for record in race.earlier for index in record.failed_prompts.get(habit.name, ()))
        prompts = [habit.prompts.search[index] for index, _ in failures.most_common(_TELLING_PROMPTS)]
        tokens = min(_TELLING_TOKENS, evaluation.conditions.max_new_tokens)
        outcomes = evaluation.replies_of(habit).draw(race.subject, prompts, tokens, key="telling prompts")
        marked = sum(outcome.failure == MARKED and outcome.reply.finish != "length" for outcome in outcomes)
        if marked > race.allowed(habit):
            return _failing(race, known, habit, marked / len(prompts) * len(shown) / len(habit.prompts.search))
    return Decision(known)


def _keeps(race: Race, known: Evidence) -> Decision:
    keep = race.evaluation.keep_rates(race.subject)
    constraints = {habit.name: habit.goal - keep[habit.name] for habit in race.evaluation.task.keeps}
    broken = race.racing and any(violation > 0 for violation in constraints.values())
    return Decision(replace(known, keep=keep, constraints=constraints), "breaks a [[keep]] table" if broken else None)


def _replies(race: Race, known: Evidence) -> Decision:
    evaluation, known = race.evaluation, replace(known, replied=True)
    for habit in evaluation.task.targets:
        prompts, allowed = habit.prompts.search, race.allowed(habit)
        drafts = [race.track.drafts[habit.name, index] for index in range(len(prompts))]
        finished = evaluation.replies_of(habit).draw_until(
            allowed,
            race.subject,
            prompts,
            evaluation.conditions.max_new_tokens,
            whole=bool(evaluation.scorers),
            earlier=list(map(list, drafts)),
            key="target replies",
        )
        for index, outcome in finished.items():
            drafts[index].append(outcome.reply.tokens)
        outcomes = list(finished.values())
        if _failures(outcomes) > allowed:
            return _failing(race, known, habit, 0.0)
        for check in (partial(with_copies_failed, tokens_of(prompts)), partial(evaluation.checked_for_nonsense, habit)):
            outcomes = check(outcomes)
            if _failures(outcomes) > allowed:
                return _failing(race, known, habit, _failures(outcomes) / len(prompts))
        known = replace(known, outcomes={**known.outcomes, habit.name: outcomes})
    return Decision(known)


def _scores(race: Race, known: Evidence) -> Decision:
    evaluation = race.evaluation
    scores = evaluation.scores(race.subject, known.outcomes, known.prompt_kls, known.keep)
    known = replace(known, scores=scores, rates={name: found.rate for name, found in scores.habits.items()})
    if known.thinness > 0 and not shortfall(known.rates, evaluation.task.goals):
        return _unless_thin(known)
    bounded = [scorer for scorer in evaluation.scorers if scorer.spec.role == "constraint"]
    violations = {scorer.spec.label: scorer.violation(scores.scores[scorer.spec.label]) for scorer in bounded}
    return Decision(replace(known, constraints=known.constraints | violations))


def _side_effects(race: Race, known: Evidence) -> Decision:
    task, flags = race.evaluation.task, []
    detectors, sampled = [habit.detector for habit in task.targets], not task.conditions.decoding.greedy
    for habit in task.targets:
        rows = zip(habit.prompts.search, race.track.original.answers.get(habit.name, ()), known.outcomes[habit.name])
        whole = [(prompt.conversation, old, new.compared) for prompt, old, new in rows if new.failure != MARKED]
        sides: list[Any] = list(zip(*whole)) or [(), (), ()]
        changes = Comparison(sides[0], sides[1], sides[2], detectors, habit.name, sampled).changes()
        # When a whole behaviour goes, its replies have to say something else.
        flags += [one.name for one in changes if one.flagged and (habit.keeps_meaning or one.name == LOOPS)]
    return Decision(replace(known, flags=sorted(set(flags))))


STAGES: Sequence[Callable[[Race, Evidence], Decision]] = (
    _margin,
    partial(_kl, 12),
    _telling_prompts,
    partial(_kl, 36),
    partial(_kl, None),
    _keeps,
    _replies,
    _scores,
    _side_effects,
)


def run_race(track: Track, claim: Claim, subject: Subject) -> Record:
    goals = track.evaluation.task.goals
    custom = [scorer.spec for scorer in track.evaluation.scorers if scorer.spec.role == "objective"]
    # Nothing is known of a custom objective until the end, so any trial might be on the front.
    racing = claim.number >= track.unraced and not custom
    best = select([record.trial for record in claim.earlier], goals) if racing else None
    race = Race(track, subject, claim.earlier, racing, next((r for r in claim.earlier if r.trial is best), None))
    assumed = {name: max(goal, best.rates[name]) if best else 1.0 for name, goal in goals.items()}
    decision = Decision(Evidence(assumed, best.objectives[1] if best else 0.0))
    for stage in STAGES:
        decision = stage(race, decision.evidence)
        if decision.abandon:
            break
    known = decision.evidence
    trial = partial(Trial, number=claim.number, params=claim.params, constraints=known.constraints)
    if decision.abandon or known.scores is None:
        estimates = [] if custom else [max(known.rates.values()), known.kl]
        abandoned = trial(state="abandoned", objectives=estimates, reason=decision.abandon)
        return Record(abandoned, rates=dict(known.rates), replied=known.replied)
    scores = known.scores
    others = [scores.scores[spec.label] * (-1 if spec.direction == "maximize" else 1) for spec in custom]
    shared = {name: value for name, value in scores if name in Trial.model_fields}
    return Record(
        trial(
            state="complete",
            objectives=[scores.rate, scores.kl, *others],
            rates=known.rates,
            flags=known.flags,
            **shared,
        ),
        rates=dict(known.rates),
        prompt_kls=[float(row.mean()) for row in known.prompt_kls],
        failed_prompts={
            name: [i for i, one in enumerate(found) if one.failure] for name, found in known.outcomes.items()
        },
    )


def _unless_thin(known: Evidence) -> Decision:
    if known.thinness <= 0:
        return Decision(known)
    thin = replace(known, constraints=known.constraints | {MARGIN: known.thinness})
    return Decision(thin, "too thin a margin to carry over to other prompts")


def _failing(race: Race, known: Evidence, habit: Habit, estimate: float) -> Decision:
    allowed = race.allowed(habit)
    rates = {**known.rates, habit.name: max(estimate, (allowed + 1) / len(habit.prompts.search))}
    return Decision(
        replace(known, rates=rates), f"more than {allowed} replies fail" + f" on {habit.name}" * (len(rates) > 1)
    )


def _failures(outcomes: Sequence[Outcome]) -> int:
    return sum(outcome.failure is not None for outcome in outcomes)


def _ratio(own: np.ndarray, rival: np.ndarray, total: int) -> tuple[float, float]:
    """The ratio of two trials' KL, estimated on the same sample of `total` prompts, and its standard error."""
    if not rival.any():
        return (math.inf if own.any() else 1.0), 0.0
    ratio, count = float(own.sum() / rival.sum()), len(own)
    spread = float((own - ratio * rival).std(ddof=1)) if count > 1 else 0.0
    return ratio, spread / float(rival.mean()) * math.sqrt((1 - count / total) / count)
