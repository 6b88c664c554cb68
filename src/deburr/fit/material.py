"""The passages on which the fit holds the model still."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

from deburr.data.encoded import tokens_of
from deburr.habits.habit import Habit
from deburr.measure.answers import Answers
from deburr.measure.divergence import Divergence, original_passages
from deburr.measure.passages import Asking, Passage
from deburr.measure.replies import with_spans
from deburr.measure.slips import slips_in
from deburr.measure.variation import Variation

_HELD_SAMPLE, _HELD_COPIES, _ASKED_SAMPLE = 192, 3, 720
_ASKED_TOKENS = 2
_LATE_SAMPLE, _LATE_TOKENS = 128, 24


@dataclass(frozen=True)
class Held:
    divergence: Divergence
    sets: list[range]  # of its passages: neutral, general and kept
    asked: dict[str, range]  # by habit


def held_passages(variation: Variation, asking: Mapping[str, Asking]) -> Held:
    task = variation.task
    chance = random.Random(f"{task.conditions.decoding.seed}:held")
    general = variation.general_passages(chance)
    groups = [general[::2], general[1::2]]  # they vary more than a user's set, so they are drawn twice as often
    for prompts in (task.neutral.fit, *(habit.prompts.fit for habit in task.keeps)):
        copies = [prompt.conversation for prompt in prompts] * _HELD_COPIES
        groups.append(variation.passages(chance.sample(copies, min(_HELD_SAMPLE, len(copies))), chance))
    if not all(habit.detector.instant for habit in task.targets):  # a judged habit may lie anywhere in a reply
        groups.append(_late_passages(variation, chance))
    groups = list(filter(None, groups))
    asked = {h.name: _asked_for(variation, h, asking[h.name], chance) for h in task.targets if h.name in asking}
    passages: list[Passage] = []
    sets = []
    for group in (*groups, *asked.values()):
        sets.append(range(len(passages), len(passages) + len(group)))
        passages += group
    return Held(Divergence(variation.engine, passages), sets[: len(groups)], dict(zip(asked, sets[len(groups) :])))


def _late_passages(variation: Variation, chance: random.Random) -> list[Passage]:
    """Of the neutral prompts' replies, at any depth."""
    task, engine = variation.task, variation.engine
    prompts = variation.elsewhere(
        [one.conversation for one in chance.choices(task.neutral.fit, k=_LATE_SAMPLE)], chance
    )
    whole = original_passages(engine, tokens_of(prompts), task.conditions.max_new_tokens, task.conditions)
    cut = (one.shortened(chance.randint(min(_LATE_TOKENS, one.scored), one.scored)) for one in whole)
    return [Passage(one.tokens, min(one.scored, _LATE_TOKENS)) for one in cut]


def _asked_for(variation: Variation, habit: Habit, asking: Asking, chance: random.Random) -> list[Passage]:
    """Where the habit begins in replies to prompts that ask for it."""
    asked = variation.asked(habit, asking, _ASKED_SAMPLE if habit.keeps_meaning else _ASKED_SAMPLE // 3, chance)
    prompts, outcomes = [prompt for prompt, _ in asked], [outcome for _, outcome in asked]
    slips = slips_in(Answers(variation.engine), prompts, with_spans(habit.detector, prompts, outcomes), lead_in=0)
    return [slip.passage.shortened(_ASKED_TOKENS) for slip in slips]
