"""What the fit learns about one habit: how it is gathered from replies, and drawn for a step."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import ClassVar

from deburr.config import set_name
from deburr.data.encoded import Prompt
from deburr.edit.live import Subject
from deburr.errors import InputError
from deburr.fit.losses import Aims, Term, taught, unlikely
from deburr.fit.repairs import TAUGHT, repaired_slips, unmarked_phrases
from deburr.fit.state import Lesson
from deburr.habits.clauses import sentence_starts
from deburr.habits.habit import Habit
from deburr.measure.replies import Outcome, Replies
from deburr.measure.slips import slips_in
from deburr.measure.variation import Variation

GROUP = 6  # replies in a pass
_LATER_SAMPLES, _LAST_RESORT = 128, 2048
_OPENING = 44  # tokens searched for a habit that opens replies: an edit may only put it off by a sentence or two
_PAST_THE_MARKER = 20 + TAUGHT  # tokens: the rest of its clause, and what is taught after it
_MARKED_SHARES = 1 / 3, 2 / 3


@dataclass(frozen=True)
class Tutor:
    """Removes a behaviour: its marked phrases are made unlikely, and the model takes any other road."""

    variation: Variation
    habit: Habit
    samples: ClassVar[int] = 256  # of the original's replies
    whole: ClassVar[bool] = False
    nothing_to_fit: ClassVar[str] = (
        "no reply to the fit prompts of {} shows the behaviour, so there is nothing to fit. "
        "Give it fit prompts like its search prompts"
    )

    def first(self, chance: random.Random) -> Lesson:
        original, tokens = Subject(self.variation.engine), self.variation.task.conditions.max_new_tokens
        for attempt, count in enumerate((self.samples, _LAST_RESORT)):
            lesson = self._gather(original, count, tokens, -attempt, chance)
            if lesson.slips or lesson.examples or lesson.replies or self.habit.pairs:
                return lesson
        raise InputError(f"{self.nothing_to_fit.format(set_name(self.habit.name))}, and start again in another output.")

    def with_survivors(self, lesson: Lesson, edited: Subject, number: int, chance: random.Random) -> Lesson:
        tokens = self.variation.task.conditions.max_new_tokens
        if self.habit.detector.instant and sum(slip.opens_reply for slip in lesson.slips) > 0.8 * len(lesson.slips):
            tokens = min(tokens, _OPENING)
        found = self._gather(edited, _LATER_SAMPLES, tokens, number, chance)
        survivors, examples = lesson.survivors + found.slips, lesson.examples + found.examples
        return replace(lesson, survivors=survivors, examples=examples, replies=lesson.replies + found.replies)

    def terms(self, lesson: Lesson, aims: Aims, chance: random.Random) -> list[Term]:
        slips = chance.sample(lesson.survivors, min(len(lesson.survivors) // 2, GROUP // 2))
        slips += chance.choices(lesson.slips + lesson.survivors, k=GROUP - len(slips))
        return [unlikely(slip, aims.margin) for slip in slips]

    @cached_property
    def _replies(self) -> Replies:
        """Greedy replies are too few and too alike to learn from what to say instead."""
        decoding = self.variation.task.conditions.decoding
        return Replies(
            self.variation.engine, self.habit.detector, decoding if type(self) is Tutor else decoding.sampled
        )

    def _gather(self, subject: Subject, count: int, tokens: int, batch: int, chance: random.Random) -> Lesson:
        # The original's replies are needed whole, for how they go on.
        after = (_PAST_THE_MARKER if subject.edit.projections else tokens) * self.habit.keeps_meaning
        prompts = self._prompts(count, chance)
        samples = [batch * _LAST_RESORT + row for row in range(len(prompts))]
        outcomes = self._replies.draw(subject, prompts, tokens, self.whole, after, samples=samples, key="fit replies")
        return self._lesson(prompts, outcomes, chance)

    def _prompts(self, count: int, chance: random.Random) -> list[Prompt]:
        return self.variation.prompts(self.habit, count, chance)

    def _lesson(self, prompts: list[Prompt], outcomes: list[Outcome], chance: random.Random) -> Lesson:
        return Lesson(slips_in(self._replies.answers, prompts, outcomes))


class WordingTutor(Tutor):
    """Removes a wording: the model is also taught its own replies without the marked words."""

    samples = 640

    def terms(self, lesson: Lesson, aims: Aims, chance: random.Random) -> list[Term]:
        original, surviving = lesson.slips, lesson.survivors
        # Replies with and without the habit come as often as the model gives them, so that it keeps that mix.
        share = min(max(len(original) / (len(original) + len(lesson.unmarked)), _MARKED_SHARES[0]), _MARKED_SHARES[1])
        marked = int(GROUP * share + chance.random()) if lesson.unmarked else GROUP
        slips = chance.choices(original, k=marked) + chance.sample(surviving, min(len(surviving) // 4, 2))
        # A reply has one opening but many sentences, so what is said at a later one counts for that much less.
        later = min(len(original) / max(len(lesson.unmarked) * lesson.sentences, 1) * (1 - share) / share, 1)
        temperature = self._replies.decoding.temperature
        return [
            *(unlikely(replace(slip, opens_reply=False), aims.margin) for slip in slips),
            *(taught(one.better, temperature, later if one.opens_sentence else 1) for one in slips if one.better),
            *(taught(one.sequel, temperature) for one in slips if one.sequel),
            *(taught(phrase, temperature) for phrase in chance.choices(lesson.unmarked, k=GROUP - marked)),
        ]

    def _lesson(self, prompts: list[Prompt], outcomes: list[Outcome], chance: random.Random) -> Lesson:
        engine, replies = self.variation.engine, self._replies
        slips = repaired_slips(engine, replies, prompts, outcomes)
        unmarked = unmarked_phrases(engine, replies, prompts, outcomes, slips, chance) if slips else []
        sentences = [len(sentence_starts(outcome.answer)) for outcome in outcomes if outcome.failure is None]
        return Lesson(slips, [], unmarked, fmean(sentences or [1]))
