"""Which trial is proposed next, on made-up outcomes."""

import pytest

from deburr.config import Study
from deburr.edit.space import Space
from deburr.results import IN_FULL, Trial, pareto_front, select
from deburr.study.sampling import PARENT, Sampler, aims_of, planned_trials
from deburr.study.stages import FIT, SITES, directions_of
from deburr.study.trials import Record
from studies import saved

GOALS = {"target": 0.05}


@pytest.fixture
def sampler(finished):
    study = saved(finished[0])
    stored = study.stages.require
    space = Space(study.definition.settings.search, stored(SITES), [stored(directions_of(0))], stored(FIT))
    return Sampler(space, 0, GOALS, 2, refits=3)


def play(sampler, count, stillest):
    """A model on which a stiller fit has less KL, until the habit returns."""
    records, stillness = [], {}
    for number in range(count):
        params = sampler.propose(number, records, [])
        own = stillness.setdefault(params.get("fit", 0), aims_of(params).stillness)
        rate, kl = min(max(own / stillest, 0.9) / params["scale"] - 0.9, 1), params["scale"] ** 2 / own
        scores = {"rate": max(rate, 0), "kl": kl, "objectives": [max(rate, 0), kl]}
        trial = Trial(number=number, state="complete", params=params, **scores)
        records.append(Record(trial, rates=trial.rates))
    return [record.trial for record in records]


def stillnesses(trials):
    return [aims_of(trial.params).stillness for trial in trials if trial.number == 0 or PARENT in trial.params]


def test_refits_tighten_until_the_habit_returns_and_then_close_in(sampler):
    trials = play(sampler, 16, stillest=150)
    first, second, third, fourth = stillnesses(trials)
    assert first < second < fourth < third and third > 150
    assert select(trials, GOALS).kl < 0.4 * trials[0].kl
    assert len(pareto_front(trials)) >= 6


def test_a_fit_that_misses_the_goal_is_loosened(sampler):
    found = stillnesses(play(sampler, 3, stillest=2))
    assert found == sorted(found, reverse=True)


@pytest.mark.parametrize(("marked", "varied", "stiller"), [(0, 0.03, True), (0.08, 0.03, False), (0, 0.08, False)])
def test_a_fit_that_misses_the_goal_only_by_its_loops_is_not_made_bolder(sampler, marked, varied, stiller):
    scores = {"rate": 0.08, "marker_rate": marked, "search_rates": {"target": 0.08}, "varied_rates": {"target": varied}}
    first = Trial(number=0, state="complete", params=sampler.propose(0, [], []), objectives=[0.08, 1], kl=1, **scores)
    refit = sampler.propose(1, [Record(first, rates=first.rates)], [])
    assert (refit["stillness"] > aims_of(first.params).stillness) == stiller


def test_other_workers_wait_for_a_refit(sampler):
    first, refit = play(sampler, 2, stillest=150)
    assert sampler.propose(2, [Record(first, rates=first.rates)], [refit.params]) is None


def test_the_search_ends_early_only_if_no_number_was_set(sampler):
    trials = play(sampler, 14, stillest=150)
    useful = max(trial.number for trial in trials if trial.params.get(IN_FULL) or trial is select(trials, GOALS))
    assert planned_trials(Study(), trials, GOALS) == useful + 41
    assert planned_trials(Study(trials=200), trials, GOALS) == 200
