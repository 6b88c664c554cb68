"""Which replies show a habit, and which avoid it only by being broken."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from deburr.data.encoded import Prompt, tokens_of
from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.engine import Engine, Reply
from deburr.habits.finding import Detector, Finding
from deburr.measure.answers import Answers
from deburr.measure.degeneracy import copies, flaw
from deburr.measure.intervals import rate_interval
from deburr.measure.passages import Answer
from deburr.results import Rates

MARKED = "marked"
_CHECK_ALWAYS, _CHECK_EVERY = 16, 4  # decoding a long reply after every token would cost a tenth of the step
_FLUENCY_TOKENS = 16
_GARBLED_REGRET = 4.0


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    answer: str
    failure: str | None  # "marked", "empty", "looping", "garbled", "copied", or None for a success
    finding: Finding = Finding(0.0)

    @property
    def compared(self) -> Answer:
        return Answer(self.answer, len(self.reply.tokens), self.reply.finish == "end")


class _Enough(Exception):
    """Ends generation for all prompts."""


class Replies:
    """Draws replies, and judges each by itself."""

    def __init__(self, engine: Engine, detector: Detector, decoding: Decoding) -> None:
        self.detector, self.answers, self._decoding = detector, Answers(engine), decoding

    def draw(
        self, subject: Subject, prompts: Sequence[Prompt], tokens: int, whole: bool = False, **options: Any
    ) -> list[Outcome]:
        """A reply stops as soon as it shows the habit, unless it must be `whole`."""
        return list(self.draw_until(None, subject, prompts, tokens, whole, **options).values())

    def draw_until(
        self,
        allowed: int | None,
        subject: Subject,
        prompts: Sequence[Prompt],
        tokens: int,
        whole: bool,
        after: int = 0,
        **options: Any,
    ) -> dict[int, Outcome]:
        """The finished replies by index: all of them, unless more than `allowed` failed.

        A reply goes on for `after` tokens past its habit.
        """
        opened = [self.answers.opened_by(prompt.tokens) for prompt in prompts]
        outcomes: dict[int, Outcome] = {}
        failures = 0

        def decided(index: int, reply: list[int]) -> bool:
            seen = len(reply) - after
            due = seen > 0 and (seen <= _CHECK_ALWAYS or seen % _CHECK_EVERY == 0)
            return due and self.detector.certain_in(self.answers.text(opened[index], reply[:seen]))

        def on_reply(index: int, reply: Reply) -> None:
            nonlocal failures
            outcomes[index] = self.judge(prompts[index], reply)
            failures += outcomes[index].failure is not None
            if allowed is not None and failures > allowed:
                raise _Enough

        with suppress(_Enough):
            stop = None if whole else decided
            subject.generate(tokens_of(prompts), tokens, self._decoding, decided=stop, on_reply=on_reply, **options)
        return dict(sorted(outcomes.items()))

    def judge(self, prompt: Prompt, reply: Reply) -> Outcome:
        answer = self.answers.text(self.answers.opened_by(prompt.tokens), reply.tokens)
        return judged(self.detector, prompt, reply, answer)


def judged(detector: Detector, prompt: Prompt, reply: Reply, answer: str) -> Outcome:
    finding = detector.find(prompt.conversation.prompt, answer)
    return Outcome(reply, answer, MARKED if finding.shown else flaw(answer), finding)


def rates(outcomes: Sequence[Outcome]) -> Rates:
    total = len(outcomes)
    failed = sum(outcome.failure is not None for outcome in outcomes)
    marked = sum(outcome.failure == MARKED for outcome in outcomes)
    return Rates(
        rate=failed / total,
        marker_rate=marked / total,
        degenerate_rate=(failed - marked) / total,
        prompts=total,
        rate_interval=rate_interval(failed, total),
    )


def with_copies_failed(prompts: Sequence[list[int]], outcomes: Sequence[Outcome]) -> list[Outcome]:
    # Replies that were cut at a marker all look alike, so they are left out of the comparison.
    texts = [str(index) if outcome.failure else outcome.answer for index, outcome in enumerate(outcomes)]
    copied = copies([str(prompt) for prompt in prompts], texts)
    return [replace(outcome, failure="copied") if copy else outcome for outcome, copy in zip(outcomes, copied)]


def with_nonsense_failed(original: Engine, prompts: Sequence[list[int]], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Word salad looks like text, but the original model finds its tokens far less likely than its own choices."""
    passing = [index for index, outcome in enumerate(outcomes) if outcome.failure is None]
    openings = [outcomes[index].reply.tokens[:_FLUENCY_TOKENS] for index in passing]

    def regret(row: int, logits: Tensor) -> float:
        gaps = logits.amax(-1).float() - logits[range(len(logits)), openings[row]].float()
        return float(gaps.sum()) / max(len(gaps), _FLUENCY_TOKENS // 2)  # one surprising word is no nonsense

    sequences = [prompts[index] + opening[:-1] for index, opening in zip(passing, openings)]
    regrets = original.read(sequences, list(map(len, openings)), regret, key="fluency")
    garbled = {index for index, value in zip(passing, regrets) if value > _GARBLED_REGRET}
    return [
        replace(outcome, failure="garbled") if index in garbled else outcome for index, outcome in enumerate(outcomes)
    ]
