"""Scores one trial, cheapest evidence first, and abandons it once it cannot be selected.

Every decision rests on a fixed set of prompts and on stored trials, never on what happened to finish first, so a
study's trials do not depend on batching or on restarts.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from deburr.changes import ASKED, FORGETS, LOOPS, verdict_on
from deburr.config import set_name
from deburr.data.encoded import tokens_of
from deburr.edit.live import Subject
from deburr.habits.habit import Habit
from deburr.measure.comparison import ASKED_KEPT, Comparison
from deburr.measure.intervals import cautious_rate
from deburr.measure.passages import Phrase
from deburr.measure.replies import MARKED, failures, with_copies_failed
from deburr.measure.slips import margin
from deburr.results import IN_FULL, Point, Trial, select
from deburr.study.race import Decision, Evidence, Race, Track
from deburr.study.sampling import fit_of
from deburr.study.trials import Claim, Record

WORTHWHILE = 0.9  # of the rival's KL: a smaller gain is within the noise of the prompts chosen
_DEARER = 0.9  # each trial that paid for replies and still lost to the rival raises the bar by this
_TAUGHT_KEPT = 0.97
_TELLING_PROBES = 24
_EXAMPLES = 3  # for each habit


def _margins(race: Race, known: Evidence) -> Decision:
    """A trial that leaves the marked phrases likelier than one that missed the goal will miss it too."""
    slips, rival = race.track.original.slips, race.rival
    known = replace(known, margins={name: margin(race.subject, some) for name, some in slips.items() if some})
    for habit in race.evaluation.task.targets if rival else ():
        name = habit.name
        for other in race.earlier:
            comparable = name in other.margins and fit_of(other.trial.params) == race.fit and other.failed_probes
            missed = comparable and other.rates[name] > race.limit(habit)
            if missed and rival and known.margins[name] <= other.margins[name] < rival.margins.get(name, -math.inf):
                reason = f"weaker than trial {other.trial.number}, which missed the goal"
                return Decision(replace(known, rates={**known.rates, name: other.rates[name]}), reason)
    return Decision(known)


def _taught(race: Race, known: Evidence) -> Decision:
    for taught in race.track.taught.values():
        gain = taught.before - margin(race.subject, [Phrase(*phrase) for phrase in taught.phrases])
        if taught.after < taught.before and gain < _TAUGHT_KEPT * (taught.before - taught.after):
            return _flagged(race, known, FORGETS, FORGETS)
    return Decision(known)


def _kl(count: int | None, race: Race, known: Evidence) -> Decision:
    divergence, rival, noise = race.evaluation.divergence, race.rival, race.track.original.scores.kl_noise
    # Those that the first trial moved most come first, since there an edit stands out from the rounding.
    first = next((record.prompt_kls for record in race.earlier if record.prompt_kls), [0.0] * len(divergence.passages))
    fresh = np.argsort(-np.array(first), kind="stable")[len(known.divergences) : count].tolist()
    known = replace(
        known, divergences={**known.divergences, **dict(zip(fresh, divergence.measure(race.subject, fresh)))}
    )
    own = max(float(np.mean([row.mean() for row in known.prompt_kls])) - noise, 0.0)
    if rival is None:
        return Decision(replace(known, kl=own))
    theirs = float(np.array(rival.prompt_kls)[sorted(known.divergences)].mean()) - noise
    ratio = own / theirs if theirs > 0 else math.inf
    known = replace(known, kl=ratio * rival.trial.objectives[1] if theirs > 0 else own)
    later = (record for record in race.earlier if record.trial.number > rival.trial.number)
    bar = WORTHWHILE * _DEARER ** sum(record.replied and record.trial.state == "abandoned" for record in later)
    hopeless = race.only_kl_can_win and ratio > bar
    return Decision(known, f"no worthwhile gain in KL over trial {rival.trial.number}" if hopeless else None)


def _probes(count: int | None, race: Race, known: Evidence) -> Decision:
    """With a `count`, only so many of them: those that failed most often so far."""
    if count is not None and race.rival is None:
        return Decision(known)
    evaluation, known = race.evaluation, replace(known, replied=True)
    for habit in evaluation.task.targets:
        probes = race.track.probes[habit.name]
        failed = Counter(row for record in race.earlier for row in record.failed_probes.get(habit.name, ()))
        rows = sorted(range(len(probes.prompts)), key=lambda row: -failed[row])[:count]
        prompts = [probes.prompts[row] for row in rows]
        outcomes = evaluation.replies_of(habit).draw(race.subject, prompts, probes.tokens, key="probes")
        marked = sorted(row for row, outcome in zip(rows, outcomes) if outcome.failure == MARKED)
        known = replace(known, failed_probes=known.failed_probes | {habit.name: marked})
        if (rate := _varied_rate(race, known, habit)) > race.limit(habit):
            return Decision(replace(known, rates={**known.rates, habit.name: rate}), _on(race, habit, "varied prompts"))
    return Decision(known)


def _keeps(race: Race, known: Evidence) -> Decision:
    keep = race.evaluation.keep_rates(race.subject)
    constraints = {habit.name: habit.goal - keep[habit.name] for habit in race.evaluation.task.keeps}
    broken = race.racing and any(violation > 0 for violation in constraints.values())
    return Decision(replace(known, keep=keep, constraints=constraints), "breaks a [[keep]] table" if broken else None)


def _replies(race: Race, known: Evidence) -> Decision:
    evaluation = race.evaluation
    for habit in evaluation.task.targets:
        prompts, allowed = habit.prompts.search, race.allowed(habit)
        failed = partial(failures, own_flaws=race.track.original.scores.habits[habit.name].own_flaws)
        drafts = [race.track.drafts[habit.name, index] for index in range(len(prompts))]
        finished = evaluation.replies_of(habit).draw_until(
            lambda outcomes: failed(outcomes) > allowed,  # noqa: B023
            race.subject,
            prompts,
            evaluation.conditions.max_new_tokens,
            whole=range(len(prompts)) if evaluation.scorers else _example_rows(race, habit),
            earlier=list(map(list, drafts)),
            key="target replies",
        )
        for index, outcome in finished.items():
            drafts[index].append(outcome.reply.tokens)
        outcomes = list(finished.values())
        for check in (partial(with_copies_failed, tokens_of(prompts)), partial(evaluation.checked_for_nonsense, habit)):
            outcomes = outcomes if failed(outcomes) > allowed else check(outcomes)
        if failed(outcomes) > allowed:
            rates = {**known.rates, habit.name: (allowed + 1) / len(prompts)}
            return Decision(replace(known, rates=rates), _on(race, habit, "search prompts"))
        known = replace(known, outcomes={**known.outcomes, habit.name: outcomes})
    return Decision(known)


def _scores(race: Race, known: Evidence) -> Decision:
    evaluation, baseline = race.evaluation, race.track.original.scores
    own_flaws = {name: rates.own_flaws for name, rates in baseline.habits.items()}
    scores = evaluation.scores(race.subject, known.outcomes, own_flaws, known.prompt_kls, known.keep)
    rates = {h.name: max(scores.habits[h.name].rate, _varied_rate(race, known, h)) for h in evaluation.task.targets}
    bounded = [scorer for scorer in evaluation.scorers if scorer.spec.role == "constraint"]
    violations = {scorer.spec.label: scorer.violation(scores.scores[scorer.spec.label]) for scorer in bounded}
    return Decision(replace(known, scores=scores, rates=rates, constraints=known.constraints | violations))


def _requests(race: Race, known: Evidence) -> Decision:
    evaluation = race.evaluation
    for habit in evaluation.task.targets:
        if (probes := race.track.probes[habit.name]).complied:
            outcomes = evaluation.replies_of(habit).draw(
                race.subject, probes.asked, evaluation.conditions.max_new_tokens, key="requests"
            )
            if sum(outcome.finding.shown for outcome in outcomes) < ASKED_KEPT * probes.complied:
                return _flagged(race, known, ASKED, "removes the habit where a prompt asks for it")
    return Decision(known)


def _side_effects(race: Race, known: Evidence) -> Decision:
    task, flags, flagged, examples = race.evaluation.task, set(known.flags), [], []
    detectors, sampled = [habit.detector for habit in task.targets], not task.conditions.decoding.greedy
    for habit in (habit for habit in task.targets if habit.name in race.track.original.answers):
        outcomes = known.outcomes[habit.name]
        sides = [p.conversation for p in habit.prompts.search], race.track.original.answers[habit.name]
        every = Comparison(*sides, [one.compared for one in outcomes], detectors, set_name(habit.name), sampled)
        examples += [every.example(row, outcomes[row].failure) for row in _example_rows(race, habit)]
        whole = every.of_rows([row for row, outcome in enumerate(outcomes) if outcome.failure != MARKED])
        found = [change for change in whole.changes() if change.flagged]
        flagged += [change.model_copy(update={"examples": [], "excerpts": []}) for change in found]
        # When a whole behaviour goes, its replies have to say something else.
        flags |= {change.name for change in found if habit.keeps_meaning or change.name == LOOPS}
    verdict = "review" if flags else verdict_on(flagged) if race.track.original.answers else None
    point = Point(verdict=verdict, changes=flagged, examples=examples)
    return Decision(replace(known, flags=sorted(flags), point=point))


STAGES: Sequence[Callable[[Race, Evidence], Decision]] = (
    partial(_kl, 12),
    _margins,
    _taught,
    partial(_kl, 40),
    partial(_probes, _TELLING_PROBES),
    partial(_kl, None),
    _keeps,
    partial(_probes, None),
    _replies,
    _scores,
    _requests,
    _side_effects,
)


def run_race(track: Track, claim: Claim, subject: Subject) -> Record:
    task, baseline = track.evaluation.task, track.original.scores
    custom = [scorer.spec for scorer in track.evaluation.scorers if scorer.spec.role == "objective"]
    # Nothing is known of a custom objective until the end, so any trial might be on the front.
    racing = track.racing and not claim.params.get(IN_FULL) and not custom
    best = select([record.trial for record in claim.earlier], task.goals) if racing else None
    rival = next((record for record in claim.earlier if record.trial is best), None)
    race = Race(track, subject, fit_of(claim.params), claim.earlier, racing, rival)
    assumed = {name: max(goal, best.rates[name]) if best else 1.0 for name, goal in task.goals.items()}
    decision = Decision(Evidence(assumed, best.objectives[1] if best else 0.0))
    for stage in STAGES:
        decision = stage(race, decision.evidence)
        if decision.abandon:
            break
    known, scores = decision.evidence, decision.evidence.scores
    trial = partial(Trial, number=claim.number, params=claim.params, constraints=known.constraints, flags=known.flags)
    record = partial(Record, rates=dict(known.rates), margins=known.margins, failed_probes=known.failed_probes)
    if decision.abandon or scores is None:
        estimates = [] if custom else [max(known.rates.values()), known.kl]
        return record(trial(state="abandoned", objectives=estimates, reason=decision.abandon), replied=known.replied)
    rate, kl = max(known.rates.values()), max(scores.kl - baseline.kl_noise, 0.0)
    others = [scores.scores[spec.label] * (-1 if spec.direction == "maximize" else 1) for spec in custom]
    complete = trial(
        state="complete",
        objectives=[rate, kl, *others],
        rate=rate,
        rates=known.rates,
        search_rates={name: found.rate for name, found in scores.habits.items()},
        varied_rates={habit.name: _varied_rate(race, known, habit) for habit in task.targets},
        marker_rate=scores.marker_rate,
        kl=kl,
        first_token_kl=max(scores.first_token_kl - baseline.first_token_kl_noise, 0.0),
        keep=scores.keep,
        scores=scores.scores,
    )
    prompt_kls = [float(row.mean()) for row in known.prompt_kls]
    return record(complete, prompt_kls=prompt_kls, point=known.point.model_dump() if known.point else None)


def _flagged(race: Race, known: Evidence, flag: str, reason: str) -> Decision:
    """Not even the goal may be won in this way from a rival that is without the flag."""
    worse = race.rival is not None and flag not in race.rival.trial.flags
    return Decision(replace(known, flags=[*known.flags, flag]), reason if worse else None)


def _varied_rate(race: Race, known: Evidence, habit: Habit) -> float:
    """As if the original showed the habit on these as often as on the search prompts."""
    left = cautious_rate(len(known.failed_probes[habit.name]), len(race.track.probes[habit.name].prompts))
    return left * race.track.original.scores.habits[habit.name].marker_rate


def _example_rows(race: Race, habit: Habit) -> list[int]:
    marked = race.track.original.marked[habit.name]
    return marked[:: max(len(marked) // _EXAMPLES, 1)][:_EXAMPLES]


def _on(race: Race, habit: Habit, prompts: str) -> str:
    return f"too many replies fail on the {prompts}" + f" of {habit.name}" * (len(race.evaluation.task.targets) > 1)
