"""Which trial comes next: the fit, then refits, then weaker edits that sketch the front, then Optuna's reshapings.

A proposal follows from the trial's number and the stored trials alone, so it is the same after any restart.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from deburr.changes import ASKED, FORGETS
from deburr.config import ScorerSpec, Study
from deburr.edit.space import Params, Range, Space
from deburr.fit.losses import Aims
from deburr.results import IN_FULL, Trial, pareto_front, select, shortfall
from deburr.study.trials import Record

# Beside the space's own parameters: the trial whose fit is used, and the one whose fit a refit starts from.
FIT_OF, PARENT = "fit", "parent"

_BEST_SHOWN, _LATEST_SHOWN = 40, 80
_RANDOM_TRIALS = 10
_FLAG = 0.01  # a side effect counts as missing the goal by this much
_STILLER, _BOLDER, _BETWEEN = (3.0, 5.0), (0.3, 0.5), (0.4, 0.6)
_MARGINS = Range(4.5, 6.0)
_STRONGER, _RESCUED_KL = (1.1, 1.3), 0.85
_SKETCHES = 0.8, 0.6, 0.42, 0.27, 0.5, 0.7, 0.34, 0.18, 0.9, 0.1  # of the best trial's strength
_FRONT_WANTED = 6
_NEAR = 0.75, 1.3  # of the best trial's scale
_PATIENCE = 40  # trials


def count_objectives(scorers: Sequence[ScorerSpec]) -> int:
    return 2 + sum(scorer.role == "objective" for scorer in scorers)


def planned_trials(study: Study, trials: Sequence[Trial], goals: Mapping[str, float]) -> int:
    """Unless the user has set a number, the search ends when so many trials in a row have added nothing."""
    best = select(trials, goals)
    if "trials" in study.model_fields_set or best is None:
        return study.trials
    useful = max(trial.number for trial in trials if trial is best or trial.params.get(IN_FULL))
    return min(max(useful + 1 + _PATIENCE, len(trials)), study.trials)


def fit_of(params: Params) -> int:
    return int(params.get(FIT_OF, 0))


def aims_of(params: Params) -> Aims:
    return Aims(**{name: params[name] for name in vars(Aims()) if name in params})


@dataclass(frozen=True)
class Sampler:
    space: Space
    seed: int
    goals: Mapping[str, float]
    objectives: int
    refits: int

    @property
    def distributions(self) -> dict[str, FloatDistribution]:
        """Of everything that a trial can have."""
        steering = dict.fromkeys((FIT_OF, PARENT, IN_FULL, *vars(Aims())), Range(0, 1e9))
        return _distributions(self.space.ranges | steering)

    def propose(
        self, number: int, finished: Sequence[Record], running: Sequence[dict[str, float]]
    ) -> dict[str, float] | None:
        if number == 0:
            return self.space.centre | {IN_FULL: 1}
        if any(PARENT in params for params in running) or not finished:
            return None
        trials, chance = [record.trial for record in finished], random.Random(f"{self.seed}:{number}")
        taken = [*(trial.params for trial in trials), *running]
        return (
            self._refit(number, trials, chance)
            or self._stronger(trials, taken)
            or self._sketch(trials, taken)
            or self._reshaping(finished, running, chance)
        )

    def _refit(self, number: int, trials: Sequence[Trial], chance: random.Random) -> dict[str, float] | None:
        """The fit goes on, holding the model more still while the habit stays away, and less once it returns."""
        fits = _fits(trials)
        if self.space.fit is None or not fits or sum(PARENT in trial.params for trial in trials) >= self.refits:
            return None
        last = aims_of(fits[-1].params).stillness
        enough = [aims_of(trial.params).stillness for trial in fits if not self._too_weak(trial)]
        if not self._too_weak(fits[-1]):
            low, high = (last * factor for factor in _STILLER)
        elif enough and enough[-1] < last:
            low, high = (enough[-1] * (last / enough[-1]) ** share for share in _BETWEEN)
        else:
            low, high = (last * factor for factor in _BOLDER)
        aims = self._ask({"stillness": Range(low, high, log=True), "margin": _MARGINS}, [], [], chance)
        return self.space.centre | aims | {FIT_OF: number, PARENT: fits[-1].number, IN_FULL: 1}

    def _stronger(self, trials: Sequence[Trial], taken: Sequence[Params]) -> dict[str, float] | None:
        """A fit that just misses may win at more strength. KL grows as the square of that."""
        best = select(trials, self.goals)
        for trial in reversed(_fits(trials)):
            scale = _STRONGER[1]
            if best is not None and not self._too_weak(best):
                scale = min(scale, math.sqrt(_RESCUED_KL * best.objectives[1] / max(trial.objectives[1], 1e-12)))
            tried = any(fit_of(params) == trial.number and params[self.space.overall[0]] > 1 for params in taken)
            if self._too_weak(trial) and scale >= _STRONGER[0] and not tried:
                return self._scaled(trial, scale)
        return None

    def _sketch(self, trials: Sequence[Trial], taken: Sequence[Params]) -> dict[str, float] | None:
        """Weaker forms of the best trial, until the front has enough points to choose from."""
        latest = max((trial.number for trial in trials if PARENT in trial.params), default=0)
        since = [trial for trial in trials if trial.number > latest]
        drawn = sum(bool(params.get(IN_FULL)) for params in taken[len(trials) - len(since) :])
        if drawn >= len(_SKETCHES) or (drawn and len(pareto_front(trials)) >= _FRONT_WANTED):
            return None
        began = next((trial.number for trial in since if trial.params.get(IN_FULL)), math.inf)
        anchor = select([trial for trial in trials if trial.number < began], self.goals) or trials[0]
        return self._scaled(anchor, _SKETCHES[drawn]) | {IN_FULL: 1}

    def _reshaping(
        self, finished: Sequence[Record], running: Sequence[Params], chance: random.Random
    ) -> dict[str, float]:
        best, ranges = select([record.trial for record in finished], self.goals), dict(self.space.ranges)
        fit = fit_of(best.params) if best else 0
        if best is not None and "scale" in ranges and not self._too_weak(best) and self.objectives == 2:
            low, high = (self._within("scale", best.params["scale"] * factor) for factor in _NEAR)
            ranges["scale"] = Range(low, high, log=True)
        shown = self._worth_showing([record for record in finished if fit_of(record.trial.params) == fit])
        taken = [*(record.trial.params for record in finished), *running]
        while (params := self._ask(ranges, shown, running, chance) | {FIT_OF: fit}) in taken:
            continue
        return params

    def _ask(
        self, ranges: Mapping[str, Range], shown: Sequence[Record], running: Sequence[Params], chance: random.Random
    ) -> dict[str, float]:
        """A fresh TPE is shown a bounded part of the history, so its cost does not grow."""
        sampler = optuna.samplers.TPESampler(
            seed=chance.getrandbits(32), multivariate=True, n_startup_trials=_RANDOM_TRIALS
        )
        study = optuna.create_study(sampler=sampler, directions=["minimize"] * self.objectives)

        def inside(params: Params) -> bool:
            return all(bounds.low <= params[name] <= bounds.high for name, bounds in ranges.items())

        def as_seen(params: Params, record: Record | None = None) -> FrozenTrial:
            own = {"params": {name: params[name] for name in ranges}, "distributions": dict(_distributions(ranges))}
            if record is None:  # other workers' trials count as poor ones, which keeps workers apart
                return create_trial(state=TrialState.RUNNING, **own)  # type: ignore[arg-type]
            values = [
                sum(max(record.rates[name], goal) for name, goal in self.goals.items()),
                *record.trial.objectives[1:],
            ]
            return create_trial(values=values, constraints={"violation": self._violation(record)}, **own)  # type: ignore[arg-type]

        study.add_trials(as_seen(record.trial.params, record) for record in shown if inside(record.trial.params))
        study.add_trials(map(as_seen, filter(inside, running)))
        return study.ask(dict(_distributions(ranges))).params

    def _scaled(self, trial: Trial, share: float) -> dict[str, float]:
        own = {name: trial.params[name] for name in self.space.ranges}
        scaled = {name: self._within(name, own[name] * share) for name in self.space.overall}
        return own | scaled | {FIT_OF: fit_of(trial.params)}

    def _within(self, name: str, value: float) -> float:
        return min(max(value, self.space.ranges[name].low), self.space.ranges[name].high)

    def _too_weak(self, trial: Trial) -> bool:
        """Broken replies count in a rate too, but more strength would not mend them."""
        too_strong, shown = trial.broken or ASKED in trial.flags, dict(trial.rates)
        if trial.search_rates and trial.marker_rate is not None:
            worst = max(trial.search_rates, key=trial.search_rates.__getitem__)  # `marker_rate` is this habit's
            shown[worst] = max(trial.marker_rate, trial.varied_rates[worst])
        return not too_strong and (shortfall(shown, self.goals) > 0 or FORGETS in trial.flags)

    def _worth_showing(self, finished: Sequence[Record]) -> list[Record]:
        records = [record for record in finished if record.trial.objectives]
        older, latest = records[:-_LATEST_SHOWN], records[-_LATEST_SHOWN:]
        best = sorted(older, key=lambda record: (self._violation(record), record.trial.objectives[1]))[:_BEST_SHOWN]
        return sorted(best, key=lambda record: record.trial.number) + latest

    def _violation(self, record: Record) -> float:
        """Missing a goal counts as a broken constraint, which spends the search near the goals."""
        misses = [record.rates[name] - goal for name, goal in self.goals.items()]
        return sum(
            max(value, 0) for value in (*misses, *record.trial.constraints.values(), _FLAG * len(record.trial.flags))
        )


def _fits(trials: Sequence[Trial]) -> list[Trial]:
    """The complete trials that are a fit as it came."""
    return [trial for trial in trials if trial.state == "complete" and trial.number == fit_of(trial.params)]


def _distributions(ranges: Mapping[str, Range]) -> dict[str, FloatDistribution]:
    return {name: FloatDistribution(bounds.low, bounds.high, log=bounds.log) for name, bounds in ranges.items()}
