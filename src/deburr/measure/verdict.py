"""Draws both models' replies to the held-out prompts, sampled and greedy, and compares them."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from deburr.changes import Change
from deburr.config import set_name
from deburr.data.encoded import Prompt, tokens_of
from deburr.decoding import GREEDY, Decoding
from deburr.edit.live import Subject
from deburr.habits.habit import Task
from deburr.measure.answers import whole_answers
from deburr.measure.comparison import Comparison
from deburr.measure.passages import Asking
from deburr.measure.requests import asked_prompts

_SAMPLED, _ASKED = 100, 60  # replies at least, from a set of any size


def compare_holdouts(
    original: Subject, edited: Subject, task: Task, asking: Mapping[str, Asking]
) -> tuple[list[Comparison], list[Change]]:
    """A comparison for each set and way of decoding, and all that they show."""
    sets = {set_name(habit.name): habit.prompts.holdout for habit in task.targets} | {"neutral": task.neutral.holdout}
    sampled, chance = task.conditions.decoding.sampled, random.Random(f"{task.conditions.decoding.seed}:asked")
    filled = {name: (prompts * _SAMPLED)[: max(_SAMPLED, len(prompts))] for name, prompts in sets.items()}
    comparisons = [
        *_compared(original, edited, task, filled, sampled),
        *_compared(original, edited, task, sets, GREEDY),
    ]
    changes = [change for comparison in comparisons for change in comparison.changes()]
    for habit in (habit for habit in task.targets if habit.name in asking):
        about = [*habit.prompts.holdout, *task.neutral.holdout]
        if asked := asked_prompts(original.engine, task, asking[habit.name], about, _ASKED, chance):
            (found,) = _compared(original, edited, task, {set_name(habit.name): asked}, sampled)
            changes.append(replace(found, detectors=[habit.detector]).where_asked())
    return comparisons, sorted(changes, key=lambda change: not change.flagged)


def _compared(
    original: Subject, edited: Subject, task: Task, sets: Mapping[str, Sequence[Prompt]], decoding: Decoding
) -> list[Comparison]:
    detectors, limit = [habit.detector for habit in task.targets], task.conditions.max_new_tokens
    comparisons = []
    for name, prompts in sets.items():
        before, after = (whole_answers(side, tokens_of(prompts), limit, decoding) for side in (original, edited))
        conversations = [prompt.conversation for prompt in prompts]
        comparisons.append(Comparison(conversations, before, after, detectors, name, not decoding.greedy))
    return comparisons
