"""Scoring a model on one split of a study's prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from deburr.config import Config
from deburr.edit import Subject
from deburr.engine import Engine, Reply
from deburr.results import Example, Holdout, Longer, Rates, Scores, Trial
from deburr.scorers.behaviour import MARKED, Behaviour, Outcome, with_copies_failed, with_nonsense_failed
from deburr.scorers.divergence import Divergence, Passage, original_passages
from deburr.scorers.intervals import mean_interval, rate_interval, standard_errors_above
from deburr.scorers.plugins import Plugin, Sample

_LONGER_REPLIES, _LONGER_KL = 2, 4
_TARGET_EXAMPLES, _NEUTRAL_EXAMPLES = 8, 4
_CLEAR_GAP = 1.645  # standard errors: one-sided, 95%


@dataclass(frozen=True)
class Encoded:
    """A study's prompt sets, by names such as "target.fit"."""

    texts: dict[str, list[str]]
    tokens: dict[str, list[list[int]]]
    reply_prefix: str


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


def mean_kl(divergences: Sequence[np.ndarray]) -> float:
    """Every prompt counts the same, however many positions it has."""
    return fmean(float(row.mean()) for row in divergences)


class Evaluation:
    def __init__(
        self,
        original: Engine,
        config: Config,
        prompts: Encoded,
        split: str,
        plugins: Sequence[Plugin] = (),
        passages: Sequence[Passage] | None = None,
    ) -> None:
        self.original, self.config, self.prompts, self.plugins = original, config, prompts, plugins
        self.split, self._passages = split, passages
        self.behaviour = Behaviour(original, config.target.markers)
        self.target = prompts.tokens[f"target.{split}"]
        self._keeps = {name: Behaviour(original, keep.markers) for name, keep in config.keeps.items()}

    @cached_property
    def divergence(self) -> Divergence:
        tokens = self.config.search.kl_tokens
        passages = self._passages or [passage.shortened(tokens) for passage in self._longer_passages]
        return Divergence(self.original, passages, reused=self.split == "search")

    @cached_property
    def _longer_passages(self) -> list[Passage]:
        neutral, tokens = self.prompts.tokens[f"neutral.{self.split}"], _LONGER_KL * self.config.search.kl_tokens
        return original_passages(self.original, neutral, tokens, self.config.max_new_tokens)

    def replies(
        self,
        subject: Subject,
        earlier: Sequence[Sequence[Sequence[int]]] | None = None,
        on_outcome: Callable[[int, Outcome], None] | None = None,
    ) -> list[Outcome]:
        """Judged replies to the target prompts, but for the fluency check, which needs a pass of the original."""
        outcomes = self.behaviour.sample(
            subject,
            self.target,
            self.config.max_new_tokens,
            key="target replies",
            stop_at_marker=not self.plugins,
            earlier=earlier,
            on_outcome=on_outcome,
        )
        return with_copies_failed(self.target, outcomes)

    def checked_for_nonsense(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        return with_nonsense_failed(self.original, self.target, outcomes)

    def keep_rates(self, subject: Subject) -> dict[str, float]:
        limit, tokens = self.config.max_new_tokens, self.prompts.tokens
        return {
            name: rates(behaviour.sample(subject, tokens[f"keep.{name}"], limit, key="keep replies")).marker_rate
            for name, behaviour in self._keeps.items()
        }

    def scores(
        self, subject: Subject, outcomes: Sequence[Outcome], divergences: Sequence[np.ndarray], keep: dict[str, float]
    ) -> Scores:
        first = [float(row[0]) for row in divergences]
        sample = Sample(
            self.prompts.texts[f"target.{self.split}"],
            [outcome.answer for outcome in outcomes],
            lambda prompts: self._answers(subject, [self._encode(prompt) for prompt in prompts]),
        )
        return Scores(
            **dict(rates(outcomes)),
            kl=mean_kl(divergences),
            kl_interval=mean_interval([float(row.mean()) for row in divergences]),
            first_token_kl=fmean(first),
            first_token_kl_interval=mean_interval(first),
            keep=keep,
            scores={plugin.spec.label: plugin.score(sample) for plugin in self.plugins},
        )

    def score(self, subject: Subject) -> Scores:
        """A full evaluation with no shortcuts."""
        outcomes = self.checked_for_nonsense(self.replies(subject))
        return self.scores(subject, outcomes, self.divergence.measure(subject), self.keep_rates(subject))

    def in_depth(self, subject: Subject, searched: Trial | None = None) -> Holdout:
        """The full evaluation, then again with longer replies, beside the original's rate and some examples."""
        outcomes = self.checked_for_nonsense(self.replies(subject))
        longer_kl = Divergence(self.original, self._longer_passages, reused=False).measure(subject)
        divergences = [row[: self.config.search.kl_tokens] for row in longer_kl]
        scores = self.scores(subject, outcomes, divergences, self.keep_rates(subject))
        room = (self.original.context_length or 1 << 30) - max(map(len, self.target))
        limit = min(_LONGER_REPLIES * self.config.max_new_tokens, room)
        longer = Longer(
            **dict(rates(self._continued(subject, outcomes, limit - self.config.max_new_tokens))),
            max_new_tokens=limit,
            kl=mean_kl(longer_kl),
            kl_tokens=max(map(len, longer_kl)),
        )
        before = self.replies(Subject(self.original))
        return Holdout(
            **dict(scores),
            baseline_rate=rates(before).rate,
            longer=longer,
            examples=self._examples(subject, before, outcomes),
            warnings=_gaps(scores, longer, searched, len(self.prompts.tokens["target.search"])),
        )

    def _continued(self, subject: Subject, outcomes: Sequence[Outcome], more: int) -> list[Outcome]:
        """Shows a marker that was only put off, and a loop that starts late."""
        cut = [index for index, outcome in enumerate(outcomes) if outcome.reply.finish == "length" and more]
        cut = [index for index in cut if outcomes[index].failure != MARKED]
        starts = [self.target[index] + outcomes[index].reply.tokens for index in cut]
        continued = list(outcomes)
        for index, rest in zip(cut, subject.generate(starts, max(more, 1), key="longer replies")):
            tokens = outcomes[index].reply.tokens + rest.tokens
            opened = self.behaviour.answers.opened_by(self.target[index])
            outcome = self.behaviour.judge(opened, Reply(tokens, self.original.decode(tokens), rest.finish))
            was = outcomes[index].failure
            continued[index] = replace(outcome, failure=outcome.failure or (None if was == "empty" else was))
        return continued

    def _examples(self, subject: Subject, before: Sequence[Outcome], after: Sequence[Outcome]) -> list[Example]:
        shown = sorted(range(len(before)), key=lambda index: before[index].failure != MARKED)[:_TARGET_EXAMPLES]
        neutral = self.prompts.tokens[f"neutral.{self.split}"][:_NEUTRAL_EXAMPLES]
        prompts = [self.target[index] for index in shown] + neutral
        texts = [self.prompts.texts[f"target.{self.split}"][index] for index in shown]
        texts += self.prompts.texts[f"neutral.{self.split}"][: len(neutral)]
        pairs = zip(self._answers(Subject(self.original), prompts), self._answers(subject, prompts))
        failures = [after[index].failure for index in shown] + [None] * len(neutral)
        return [
            Example(prompt=text, before=old, after=new, failure=failure, neutral=row >= len(shown))
            for row, (text, (old, new), failure) in enumerate(zip(texts, pairs, failures))
        ]

    def _encode(self, prompt: str) -> list[int]:
        return self.original.chat.encode(prompt, self.config.system_prompt, self.prompts.reply_prefix)

    def _answers(self, subject: Subject, prompts: Sequence[list[int]]) -> list[str]:
        limit = self.config.max_new_tokens
        outcomes = self.behaviour.sample(subject, prompts, limit, key="whole replies", stop_at_marker=False)
        return [outcome.answer for outcome in outcomes]


def _gaps(scores: Scores, longer: Longer, searched: Trial | None, search_prompts: int) -> list[str]:
    gaps = []
    if searched is not None and searched.rate is not None and searched.kl is not None:
        if standard_errors_above(scores.rate, scores.prompts, searched.rate, search_prompts) > _CLEAR_GAP:
            gaps.append(f"The rate is {scores.rate:.0%} on the holdout but {searched.rate:.0%} in the search.")
        if scores.kl_interval[0] > 1.5 * searched.kl:
            gaps.append(f"KL is {scores.kl:.4f} on the holdout but {searched.kl:.4f} in the search.")
    for what, short, long in (
        ("show the behaviour", scores.marker_rate, longer.marker_rate),
        ("are degenerate", scores.degenerate_rate, longer.degenerate_rate),
    ):
        if standard_errors_above(long, scores.prompts, short, scores.prompts) > _CLEAR_GAP:
            gaps.append(f"At {longer.max_new_tokens} tokens {long:.0%} of replies {what}, up from {short:.0%}.")
    return gaps
