"""Draws both models' replies to the held-out prompts, sampled and greedy, and compares them."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from deburr.changes import Change
from deburr.config import set_name
from deburr.data.encoded import Prompt, tokens_of
from deburr.decoding import GREEDY, Decoding
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.habit import Task
from deburr.measure.answers import answers_of_each
from deburr.measure.comparison import Comparison
from deburr.measure.passages import Answer, Asking
from deburr.measure.requests import asked_prompts

_SAMPLED, _ASKED = 100, 60  # replies at least, from a set of any size
Drawn = tuple[Sequence[Answer], Sequence[Answer]]  # the original's and the edited model's


class Jury:
    def __init__(self, original: Engine, task: Task, asking: Mapping[str, Asking]) -> None:
        self._original, self._task, self._asking = original, task, asking
        self._own: dict[tuple[str, bool, Decoding], list[Answer]] = {}

    def compare(self, edited: Subject, drawn: Mapping[str, Drawn]) -> tuple[list[Comparison], list[Change]]:
        """A comparison for each set and way of decoding, and all that they show.

        `drawn` has the answers to some sets, in the study's own decoding.
        """
        task, studied = self._task, self._task.conditions.decoding
        sets = {set_name(h.name): h.prompts.holdout for h in task.targets} | {"neutral": task.neutral.holdout}
        comparisons = []
        for decoding, least in ((studied.sampled, _SAMPLED), (GREEDY, 0)):
            for name, prompts in sets.items():
                known = drawn[name] if name in drawn and decoding.greedy == studied.greedy else ((), ())
                filled = (prompts * _SAMPLED)[: max(least, len(prompts))]
                comparisons.append(self._compared(edited, name, filled, decoding, known))
        changes = [change for comparison in comparisons for change in comparison.changes()]
        chance = random.Random(f"{studied.seed}:asked")
        for habit in (habit for habit in task.targets if habit.name in self._asking):
            about = [*habit.prompts.holdout, *task.neutral.holdout]
            if asked := asked_prompts(self._original, task, self._asking[habit.name], about, _ASKED, chance):
                found = self._compared(edited, set_name(habit.name), asked, studied.sampled, asked=True)
                changes.append(replace(found, detectors=[habit.detector]).where_asked())
        return comparisons, sorted(changes, key=lambda change: not change.flagged)

    def _compared(
        self,
        edited: Subject,
        name: str,
        prompts: Sequence[Prompt],
        decoding: Decoding,
        known: Drawn = ((), ()),
        asked: bool = False,
    ) -> Comparison:
        tokens, limit, key = tokens_of(prompts), self._task.conditions.max_new_tokens, (name, asked, decoding)
        own = self._own.setdefault(key, list(known[0]))
        sides = (Subject(self._original), len(own)), (edited, len(known[1]))
        before, after = answers_of_each(sides, tokens, limit, decoding)
        own += before
        conversations, detectors = [one.conversation for one in prompts], [h.detector for h in self._task.targets]
        return Comparison(conversations, own, [*known[1], *after], detectors, name, not decoding.greedy)
