"""Scoring a model on one split of a study's prompts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np

from deburr.data.conversation import Asked
from deburr.data.encoded import tokens_of
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.habits.habit import Habit, Task
from deburr.measure.answers import whole_answers
from deburr.measure.divergence import Divergence, original_passages
from deburr.measure.intervals import mean_interval
from deburr.measure.passages import Passage
from deburr.measure.replies import Outcome, Regrets, Replies, rates, with_copies_failed, with_nonsense_failed
from deburr.measure.scorers import Sample, Scorer
from deburr.results import Scores, by_habit

Outcomes = Mapping[str, Sequence[Outcome]]  # by habit


def mean_kl(divergences: Sequence[np.ndarray]) -> float:
    """Every prompt counts the same, however many positions it has."""
    return fmean(float(row.mean()) for row in divergences)


class Evaluation:
    def __init__(
        self,
        original: Engine,
        task: Task,
        split: str,
        scorers: Sequence[Scorer] = (),
        passages: Sequence[Passage] | None = None,
    ) -> None:
        self.original, self.task, self.split, self.scorers = original, task, split, scorers
        self.conditions, self._passages = task.conditions, passages
        self._regrets: Regrets = {}

    @cached_property
    def divergence(self) -> Divergence:
        passages = self._passages or self.neutral_passages(self.conditions.kl_tokens)
        return Divergence(self.original, passages, reused=self.split == "search")

    def neutral_passages(self, tokens: int) -> list[Passage]:
        return original_passages(self.original, tokens_of(self.task.neutral[self.split]), tokens, self.conditions)

    def replies_of(self, habit: Habit) -> Replies:
        return Replies(self.original, habit.detector, self.conditions.decoding)

    def draw(self, subject: Subject, habit: Habit, whole: bool = False) -> list[Outcome]:
        """Judged replies, but for the fluency check, which needs a pass of the original."""
        prompts, whole = habit.prompts[self.split], whole or (bool(self.scorers) and not habit.stays)
        key = "keep replies" if habit.stays else "target replies"
        outcomes = self.replies_of(habit).draw(subject, prompts, self.conditions.max_new_tokens, whole, key=key)
        return with_copies_failed(tokens_of(prompts), outcomes)

    def checked_for_nonsense(self, habit: Habit, outcomes: Sequence[Outcome]) -> list[Outcome]:
        return with_nonsense_failed(self.original, tokens_of(habit.prompts[self.split]), outcomes, self._regrets)

    def keep_rates(self, subject: Subject) -> dict[str, float]:
        measurable = [habit for habit in self.task.keeps if habit.prompts[self.split]]  # format 1 held none out
        return {habit.name: rates(self.draw(subject, habit)).marker_rate for habit in measurable}

    def sample(self, subject: Subject, outcomes: Outcomes) -> Sample:
        """For the user's scorers."""
        conditions, targets = self.conditions, self.task.targets

        def generate(prompts: list[Asked]) -> list[str]:
            asked = [self.original.chat.encode(p, conditions.system_prompt, conditions.reply_prefix) for p in prompts]
            return [one.text for one in whole_answers(subject, asked, conditions.max_new_tokens, conditions.decoding)]

        texts = [prompt.conversation.prompt for habit in targets for prompt in habit.prompts[self.split]]
        return Sample(texts, [outcome.answer for habit in targets for outcome in outcomes[habit.name]], generate)

    def scores(
        self,
        subject: Subject,
        outcomes: Outcomes,
        own_flaws: Mapping[str, int],
        divergences: Sequence[np.ndarray],
        keep: dict[str, float],
    ) -> Scores:
        first, sample = [float(row[0]) for row in divergences], self.sample(subject, outcomes)
        return Scores(
            **by_habit({name: rates(found, own_flaws[name]) for name, found in outcomes.items()}),
            kl=mean_kl(divergences),
            kl_interval=mean_interval([float(row.mean()) for row in divergences]),
            first_token_kl=fmean(first),
            first_token_kl_interval=mean_interval(first),
            keep=keep,
            scores={scorer.spec.label: scorer.score(sample) for scorer in self.scorers},
        )
