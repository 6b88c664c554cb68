"""Which replies show a habit, and which avoid it only by being broken."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from deburr.data.encoded import Prompt, tokens_of
from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.engine import Engine, Reply
from deburr.habits.finding import Detector, Exchange, Finding
from deburr.measure.answers import Answers
from deburr.measure.degeneracy import copies, flaw
from deburr.measure.intervals import rate_interval
from deburr.measure.passages import Answer
from deburr.results import Rates

MARKED = "marked"
_CHECK_ALWAYS, _CHECK_EVERY = 16, 4  # decoding a long reply after every token would cost a tenth of the step
_FLUENCY_TOKENS = 16
_GARBLED_REGRET = 4.0
Regrets = dict[tuple[tuple[int, ...], tuple[int, ...]], float]  # by prompt and opening, which many edits share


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
        self.detector, self.answers, self.decoding = detector, Answers(engine), decoding

    def draw(
        self,
        subject: Subject,
        prompts: Sequence[Prompt],
        tokens: int,
        whole: bool = False,
        after: int = 0,
        **options: Any,
    ) -> list[Outcome]:
        """Unless it must be `whole`, a reply stops `after` so many tokens past the habit."""
        every = range(len(prompts) * whole)
        return list(self.draw_until(lambda _: False, subject, prompts, tokens, every, after, **options).values())

    def draw_until(
        self,
        enough: Callable[[Collection[Outcome]], bool],
        subject: Subject,
        prompts: Sequence[Prompt],
        tokens: int,
        whole: Container[int] = (),
        after: int = 0,
        **options: Any,
    ) -> dict[int, Outcome]:
        """The finished replies by index: all of them, unless fewer are `enough`. Those in `whole` are not cut."""
        opened = [self.answers.opened_by(prompt.tokens) for prompt in prompts]
        outcomes: dict[int, Outcome] = {}

        def decided(index: int, reply: list[int]) -> bool:
            seen = len(reply) - after
            due = seen > 0 and index not in whole and (seen <= _CHECK_ALWAYS or seen % _CHECK_EVERY == 0)
            return due and self.detector.certain_in(self.answers.text(opened[index], reply[:seen]))

        def on_reply(index: int, reply: Reply) -> None:
            outcomes[index] = self.judge([prompts[index]], [reply])[0]
            if outcomes[index].failure is not None and enough(outcomes.values()):
                raise _Enough

        if not self.detector.instant:  # a judge takes them all at once
            drawn = subject.generate(tokens_of(prompts), tokens, self.decoding, **options)
            return dict(enumerate(self.judge(prompts, drawn)))
        with suppress(_Enough):
            subject.generate(tokens_of(prompts), tokens, self.decoding, decided=decided, on_reply=on_reply, **options)
        return dict(sorted(outcomes.items()))

    def judge(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[Outcome]:
        answers = [self.answers.text(self.answers.opened_by(p.tokens), one.tokens) for p, one in zip(prompts, replies)]
        findings = self.detector.find_all(exchanges(prompts, answers))
        return [
            Outcome(reply, answer, MARKED if finding.shown else flaw(answer), finding)
            for reply, answer, finding in zip(replies, answers, findings)
        ]


def exchanges(prompts: Sequence[Prompt], answers: Iterable[str]) -> list[Exchange]:
    return [(prompt.conversation.prompt, answer) for prompt, answer in zip(prompts, answers)]


def with_spans(detector: Detector, prompts: Sequence[Prompt], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """A judge has to be asked again to tell where a habit is."""
    findings = detector.locate_all(exchanges(prompts, (outcome.answer for outcome in outcomes)))
    return [replace(outcome, finding=finding) for outcome, finding in zip(outcomes, findings)]


def failures(outcomes: Collection[Outcome], own_flaws: int = 0) -> int:
    """The original has `own_flaws` broken replies to the same prompts, and so many are not the edit's doing."""
    marked = sum(outcome.failure == MARKED for outcome in outcomes)
    return marked + max(sum(outcome.failure is not None for outcome in outcomes) - marked - own_flaws, 0)


def flaws_in(answers: Sequence[Answer]) -> int:
    return sum(flaw(answer.text) is not None for answer in answers)


def rates(outcomes: Sequence[Outcome], own_flaws: int = 0) -> Rates:
    total, failed = len(outcomes), failures(outcomes, own_flaws)
    marked = sum(outcome.failure == MARKED for outcome in outcomes)
    return Rates(
        rate=failed / total,
        marker_rate=marked / total,
        degenerate_rate=sum(outcome.failure not in (None, MARKED) for outcome in outcomes) / total,
        original_degenerate_rate=own_flaws / total,
        prompts=total,
        rate_interval=rate_interval(failed, total),
    )


def with_copies_failed(prompts: Sequence[list[int]], outcomes: Sequence[Outcome]) -> list[Outcome]:
    # Replies that were cut at a marker all look alike, so they are left out of the comparison.
    texts = [str(index) if outcome.failure else outcome.answer for index, outcome in enumerate(outcomes)]
    copied = copies([str(prompt) for prompt in prompts], texts)
    return [replace(outcome, failure="copied") if copy else outcome for outcome, copy in zip(outcomes, copied)]


def with_nonsense_failed(
    original: Engine, prompts: Sequence[list[int]], outcomes: Sequence[Outcome], regrets: Regrets
) -> list[Outcome]:
    """Word salad looks like text, but the original model finds its tokens far less likely than its own choices."""
    openings = [(tuple(prompt), tuple(one.reply.tokens[:_FLUENCY_TOKENS])) for prompt, one in zip(prompts, outcomes)]
    new = [opening for opening, one in zip(openings, outcomes) if one.failure is None and opening not in regrets]

    def regret(row: int, logits: Tensor) -> float:
        gaps = logits.amax(-1).float() - logits[range(len(logits)), list(new[row][1])].float()
        return float(gaps.sum()) / max(len(gaps), _FLUENCY_TOKENS // 2)  # one surprising word is no nonsense

    sequences, counts = [prompt + reply[:-1] for prompt, reply in new], [len(reply) for _, reply in new]
    regrets |= zip(new, original.read(sequences, counts, regret, key="fluency"))
    return [
        replace(one, failure="garbled") if one.failure is None and regrets[opening] > _GARBLED_REGRET else one
        for opening, one in zip(openings, outcomes)
    ]
