"""What the unedited model does, measured before anything is stored."""

import random
from collections.abc import Sequence
from contextlib import suppress

from deburr.config import set_name
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.errors import InputError, NonFiniteError
from deburr.habits.habit import Habit, Task
from deburr.measure.answers import Answers
from deburr.measure.divergence import Divergence
from deburr.measure.evaluation import Evaluation, mean_kl
from deburr.measure.passages import Original
from deburr.measure.replies import MARKED, Outcome, flaws_in, rates
from deburr.measure.requests import find_asking
from deburr.measure.scorers import Scorer, ScorerFailed
from deburr.measure.slips import slips_in
from deburr.measure.variation import Variation
from deburr.results import Baseline, by_habit

_MARGIN_SLIPS = 12
_RARE, _RUNNING_ON = 0.02, 0.25


def measure_original(jittered: Subject, task: Task, scorers: Sequence[Scorer]) -> Original:
    """`jittered` differs from the original only by rounding. The scorers are tried, so that a mistake shows early."""
    engine = jittered.engine
    evaluation, original = Evaluation(engine, task, "search", scorers), Subject(engine)
    outcomes, slips = {}, {}
    for habit in task.targets:
        found = outcomes[habit.name] = evaluation.draw(original, habit, whole=True)
        _require_stopped(engine, found)
        _require_shown(habit, found)
        every = slips_in(Answers(engine), habit.prompts.search, found)
        slips[habit.name] = every[:: max(len(every) // _MARGIN_SLIPS, 1)][:_MARGIN_SLIPS]
    for scorer in scorers:
        try:
            with suppress(NonFiniteError):  # that fails only the trial that it happens in
                scorer.score(evaluation.sample(original, outcomes))
        except ScorerFailed as error:
            raise InputError(f"{error} (on the original model's replies)") from error
    general = Variation(engine, task, "search").general_passages(random.Random(task.conditions.decoding.seed))
    passages = [*evaluation.divergence.passages, *general]
    noise = Divergence(engine, passages, reused=False).measure(jittered)
    return Original(
        Baseline(
            **by_habit(
                {name: rates(found, flaws_in([one.compared for one in found])) for name, found in outcomes.items()}
            ),
            keep=evaluation.keep_rates(original),
            kl_noise=mean_kl(noise),
            first_token_kl_noise=mean_kl([row[:1] for row in noise]),
        ),
        {name: [index for index, one in enumerate(found) if one.failure == MARKED] for name, found in outcomes.items()},
        slips,
        passages,
        {name: [one.compared for one in found] for name, found in outcomes.items()},
        {habit.name: find_asking(engine, task, habit, outcomes[habit.name]) for habit in task.targets},
    )


def _require_stopped(engine: Engine, outcomes: Sequence[Outcome]) -> None:
    between = engine.chat.next_turn
    count = sum(between in engine.tokenizer.decode(outcome.reply.tokens) for outcome in outcomes) if between else 0
    if count > _RUNNING_ON * len(outcomes):
        raise InputError(
            f"the model's replies do not stop: {count} of {len(outcomes)} run on into another turn, after {between!r}. "
            "Add the token that ends a turn to eos_token_id in its generation_config.json."
        )


def _require_shown(habit: Habit, outcomes: Sequence[Outcome]) -> None:
    found, table = rates(outcomes), set_name(habit.name)
    sign, key = ("contain a marker", f"{table}.markers") if habit.detector.instant else ("are judged to", "the judge")
    if found.marker_rate <= min(_RARE, habit.goal):
        raise InputError(
            f"the {table} prompts do not show the behaviour: {found.marker_rate:.0%} of {found.prompts} replies "
            f"{sign}, so there is nothing to remove. Check {key} and the prompts. "
            f"The first reply was {outcomes[0].answer[:200]!r}"
        )
