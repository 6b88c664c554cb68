"""What the fit learns about one habit: how it is gathered from replies, and drawn for a step.

To remove a behaviour, its marked phrases are made unlikely, and the model takes any other road.
To remove a wording, the model is also taught its own replies without the marked words.
"""

import random
from dataclasses import dataclass, replace
from statistics import fmean

from deburr.config import set_name
from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.errors import InputError
from deburr.fit.losses import Term, taught, unlikely
from deburr.fit.material import Material
from deburr.fit.repairs import TAUGHT, repaired_slips, unmarked_phrases
from deburr.fit.state import Lesson
from deburr.habits.clauses import sentence_starts
from deburr.habits.habit import Habit
from deburr.measure.replies import Replies
from deburr.measure.slips import slips_in

GROUP = 6  # replies in a pass
_BEHAVIOUR_SAMPLES, _WORDING_SAMPLES = (128, 48), (640, 96)  # of the original, and in each later round
_LAST_RESORT = 2048
_OPENING = 48  # tokens generated to look for a habit that opens replies
_PAST_THE_MARKER = 3 * TAUGHT  # tokens: the rest of its clause, and what is taught after it
_MARKED_SHARES = 1 / 3, 2 / 3


@dataclass(frozen=True)
class Tutor:
    material: Material
    habit: Habit

    def first(self, chance: random.Random) -> Lesson:
        original, tokens = Subject(self.material.engine), self.material.task.conditions.max_new_tokens
        for attempt, count in enumerate((self._samples[0], _LAST_RESORT)):
            lesson = self._gather(original, count, tokens, -attempt, chance)
            if lesson.slips:
                return lesson
        raise InputError(
            f"no reply to the fit prompts of {set_name(self.habit.name)} shows the behaviour, so there is nothing to "
            "fit. Give it fit prompts like its search prompts, and start again in another output."
        )

    def with_survivors(self, lesson: Lesson, edited: Subject, number: int, chance: random.Random) -> Lesson:
        tokens = self.material.task.conditions.max_new_tokens
        if not self.habit.keeps_meaning and sum(slip.opens_reply for slip in lesson.slips) > 0.8 * len(lesson.slips):
            tokens = min(tokens, _OPENING)
        found = self._gather(edited, self._samples[1], tokens, number, chance)
        return replace(lesson, survivors=lesson.survivors + found.slips)

    def terms(self, lesson: Lesson, chance: random.Random) -> list[Term]:
        original, surviving = lesson.slips, lesson.survivors
        if not self.habit.keeps_meaning:
            slips = chance.sample(surviving, min(len(surviving) // 2, GROUP // 2))
            return list(map(unlikely, slips + chance.choices(original + surviving, k=GROUP - len(slips))))
        # Replies with and without the habit come as often as the model gives them, so that it keeps that mix.
        share = min(max(len(original) / (len(original) + len(lesson.unmarked)), _MARKED_SHARES[0]), _MARKED_SHARES[1])
        marked = int(GROUP * share + chance.random()) if lesson.unmarked else GROUP
        slips = chance.choices(original, k=marked) + chance.sample(surviving, min(len(surviving) // 4, 2))
        # A reply has one opening but many sentences, so what is said at a later one counts for that much less.
        later = min(len(original) / max(len(lesson.unmarked) * lesson.sentences, 1) * (1 - share) / share, 1)
        temperature = self._decoding.temperature
        return [
            *(unlikely(replace(slip, opens_reply=False)) for slip in slips),
            *(taught(one.better, temperature, later if one.opens_sentence else 1) for one in slips if one.better),
            *(taught(phrase, temperature) for phrase in chance.choices(lesson.unmarked, k=GROUP - marked)),
        ]

    @property
    def _samples(self) -> tuple[int, int]:
        return _WORDING_SAMPLES if self.habit.keeps_meaning else _BEHAVIOUR_SAMPLES

    @property
    def _decoding(self) -> Decoding:
        """Greedy replies are too few and too alike to teach from."""
        decoding = self.material.task.conditions.decoding
        return decoding.sampled if self.habit.keeps_meaning else decoding

    def _gather(self, subject: Subject, count: int, tokens: int, sample: int, chance: random.Random) -> Lesson:
        engine, prompts = self.material.engine, self.material.prompts(self.habit, count, chance)
        replies, after = (
            Replies(engine, self.habit.detector, self._decoding),
            _PAST_THE_MARKER * self.habit.keeps_meaning,
        )
        samples = [sample * _LAST_RESORT + row for row in range(len(prompts))] if after else [sample] * len(prompts)
        outcomes = replies.draw(subject, prompts, tokens, after=after, samples=samples, key="fit replies")
        if not self.habit.keeps_meaning:
            return Lesson(slips_in(replies.answers, prompts, outcomes))
        slips = repaired_slips(engine, replies, prompts, outcomes)
        unmarked = unmarked_phrases(engine, replies, prompts, outcomes, slips, chance) if slips else []
        sentences = [len(sentence_starts(outcome.answer)) for outcome in outcomes if outcome.failure is None]
        return Lesson(slips, [], unmarked, fmean(sentences or [1]))
