"""What the fit learns from a judge, and from a user's pairs."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from deburr.data.encoded import Prompt
from deburr.edit.live import Subject
from deburr.fit.lessons import GROUP, WordingTutor
from deburr.fit.losses import Aims, Term, preferred
from deburr.fit.repairs import Text, phrase_of
from deburr.fit.state import Example, Lesson
from deburr.measure.replies import Outcome, with_spans
from deburr.measure.requests import encoded
from deburr.measure.slips import logprobs_of
from deburr.sequences import parting_of

_GIVEN = 400  # pairs at most
_EXAMPLES = GROUP // 2  # in a group, if they are all there is


class JudgedTutor(WordingTutor):
    """Where cutting a part makes a reply pass, that part is treated as a marked one.

    Otherwise the whole reply is set against another to the same prompt that passes, as a given pair's sides are.
    """

    samples: ClassVar[int] = 512
    nothing_to_fit: ClassVar[str] = (
        "the judge of {} tells no better reply from a worse one to the same fit prompt, so there is nothing to fit. "
        "Give it `pairs`, or prompts on which the model only sometimes shows the habit"
    )

    def first(self, chance: random.Random) -> Lesson:
        engine, task, given = self.variation.engine, self.variation.task, []
        for pair in chance.sample(self.habit.pairs, min(len(self.habit.pairs), _GIVEN)):
            for prompt in encoded(engine, task, [pair.asked]):
                text = Text(engine, prompt.tokens, ends=True)
                given.append((text.tokens(pair.chosen), text.tokens(pair.rejected)))
        lesson = super().first(chance)
        return replace(lesson, examples=self._examples(given) + lesson.examples)

    def terms(self, lesson: Lesson, aims: Aims, chance: random.Random) -> list[Term]:
        parts = len(lesson.slips) + len(lesson.survivors)
        count = int(_EXAMPLES * len(lesson.examples) / (len(lesson.examples) + parts) + chance.random())
        terms = super().terms(lesson, aims, chance) if lesson.slips and count < _EXAMPLES else []
        for one in chance.choices(lesson.examples, k=count) if lesson.examples else ():
            sides = zip((one.better, one.worse), one.logprobs, (1, -1))
            terms += [
                preferred(side, logprob, self._replies.decoding.temperature, sign) for side, logprob, sign in sides
            ]
        return terms

    def _prompts(self, count: int, chance: random.Random) -> list[Prompt]:
        return super()._prompts(count // 2, chance) * 2

    def _lesson(self, prompts: list[Prompt], outcomes: list[Outcome], chance: random.Random) -> Lesson:
        lesson = Lesson([])
        if self.habit.keeps_meaning:
            outcomes = with_spans(self.habit.detector, prompts, outcomes)
            lesson = super()._lesson(prompts, outcomes, chance)
        passing, failing = defaultdict(list), []
        for prompt, outcome in zip(prompts, outcomes):
            end = [self.variation.engine.turn_end] * (outcome.reply.finish == "end")
            tokens = [*prompt.tokens, *outcome.reply.tokens, *(token for token in end if token is not None)]
            if outcome.failure is None:
                passing[tuple(prompt.tokens)].append(tokens)
            elif outcome.finding.shown and not (outcome.finding.spans and lesson.slips):
                failing.append((tuple(prompt.tokens), tokens))
        pairs = [(chance.choice(passing[prompt]), worse) for prompt, worse in failing if passing[prompt]]
        return replace(lesson, examples=self._examples(pairs))

    def _examples(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Example]:
        limit, temperature = self.variation.task.conditions.max_new_tokens, self._replies.decoding.temperature
        sides = [[phrase_of(side, parting_of(*pair), limit) for side in pair] for pair in pairs]
        phrases = [phrase for both in sides if all(side.length for side in both) for phrase in both]
        logprobs = logprobs_of(Subject(self.variation.engine), phrases, temperature, key="whole replies")
        return list(map(Example, phrases[::2], phrases[1::2], zip(logprobs[::2], logprobs[1::2]), strict=True))
