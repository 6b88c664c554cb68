"""Optuna's TPE, asked afresh for every trial.

A sampler seeded by the trial's number and shown only stored trials proposes the same thing after any restart.
It is shown a bounded part of the history, so its cost does not grow, with estimates for abandoned trials.
"""

import random
from collections.abc import Mapping, Sequence

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from deburr.config import ScorerSpec
from deburr.edit.space import Space
from deburr.study.trials import Record

_BEST_SHOWN, _LATEST_SHOWN = 40, 80
_RANDOM_TRIALS = 10
_FLAG = 0.01  # a side effect counts as missing the goal by this much


def count_objectives(scorers: Sequence[ScorerSpec]) -> int:
    return 2 + sum(scorer.role == "objective" for scorer in scorers)


class Sampler:
    def __init__(self, space: Space, seed: int, goals: Mapping[str, float], objectives: int) -> None:
        self.distributions = {name: FloatDistribution(r.low, r.high, log=r.log) for name, r in space.ranges.items()}
        self._first, self._seed, self._goals, self._objectives = space.first_trials(), seed, goals, objectives

    def propose(self, number: int, finished: Sequence[Record], running: Sequence[dict[str, float]]) -> dict[str, float]:
        if number < len(self._first):
            return self._first[number]
        shown = [self._as_seen(record) for record in self._worth_showing(finished)]
        chance = random.Random(f"{self._seed}:{number}")
        taken = [record.trial.params for record in finished] + list(running)
        while True:
            sampler = optuna.samplers.TPESampler(
                seed=chance.getrandbits(32), multivariate=True, n_startup_trials=_RANDOM_TRIALS
            )
            study = optuna.create_study(sampler=sampler, directions=["minimize"] * self._objectives)
            study.add_trials(shown)
            # Other workers' trials count as poor ones, which keeps workers apart.
            study.add_trials(
                create_trial(state=TrialState.RUNNING, params=params, distributions=dict(self.distributions))
                for params in running
            )
            params = study.ask(dict(self.distributions)).params
            if params not in taken:
                return params

    def _worth_showing(self, finished: Sequence[Record]) -> list[Record]:
        records = [record for record in finished if record.trial.objectives]
        older, latest = records[:-_LATEST_SHOWN], records[-_LATEST_SHOWN:]
        best = sorted(older, key=lambda record: (self._violation(record), record.trial.objectives[1]))[:_BEST_SHOWN]
        return sorted(best, key=lambda record: record.trial.number) + latest

    def _violation(self, record: Record) -> float:
        """Missing a goal counts as a broken constraint, which spends the search near the goals."""
        misses = [record.rates[name] - goal for name, goal in self._goals.items()]
        return sum(
            max(value, 0) for value in (*misses, *record.trial.constraints.values(), _FLAG * len(record.trial.flags))
        )

    def _as_seen(self, record: Record) -> FrozenTrial:
        return create_trial(
            params=record.trial.params,
            distributions=dict(self.distributions),
            values=[
                sum(max(record.rates[name], goal) for name, goal in self._goals.items()),
                *record.trial.objectives[1:],
            ],
            constraints={"violation": self._violation(record)},
        )
