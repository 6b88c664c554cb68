"""Checks a reloaded export against the live edit, without both models in memory at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deburr.data.encoded import Prompt, tokens_of
from deburr.edit.live import Subject
from deburr.engine import Engine
from deburr.errors import DeburrError
from deburr.habits.habit import Task
from deburr.measure.divergence import compare, logits_of
from deburr.measure.evaluation import Evaluation, mean_kl
from deburr.measure.passages import Passage
from deburr.measure.replies import flaws_in, rates
from deburr.results import Holdout, Rates, Verification

_NEUTRAL_PROMPTS, _TARGET_PROMPTS = 100, 32
# KL between two roundings of the same model.
_EXACT, _HALF_PRECISION, _QUANTISED = 1e-5, 0.02, 0.25
_SHARE_OF_EFFECT = 0.05


@dataclass(frozen=True)
class Agreement:
    """What the live edit gave at the first token of some replies, and how near to that an export must come."""

    openings: list[Passage]
    logits: list[Tensor]
    tolerance: float

    @classmethod
    def of(cls, subject: Subject, prompts: Sequence[Prompt], stored: set[torch.dtype | None]) -> Agreement:
        """`stored` are the dtypes that the edited tensors are rounded to; None stands for any quantisation."""
        openings = [Passage(tokens, 1) for tokens in tokens_of(prompts)]
        edited = [logits.cpu() for logits in logits_of(subject, openings)]
        effect = mean_kl(compare(Subject(subject.engine), openings, edited))
        exact = stored | {subject.engine.model.dtype} <= {torch.float32, torch.float64}
        rounding = _QUANTISED if None in stored else _EXACT if exact else _HALF_PRECISION
        return cls(openings, edited, rounding if rounding == _EXACT else max(rounding, _SHARE_OF_EFFECT * effect))

    def gap(self, exported: Engine) -> float:
        return mean_kl(compare(Subject(exported), self.openings, self.logits))


@dataclass(frozen=True)
class Expectation:
    """What the original and the live edit gave on the holdout."""

    task: Task
    live: dict[str, Rates]  # by habit
    neutral: list[Passage]
    original_logits: list[Tensor]
    agreement: Agreement

    @classmethod
    def of(cls, subject: Subject, task: Task, holdout: Holdout | None, stored: set[torch.dtype | None]) -> Expectation:
        original, evaluation = Subject(subject.engine), Evaluation(subject.engine, task, "holdout")
        neutral = list(evaluation.divergence.passages[:_NEUTRAL_PROMPTS])
        unscored = () if holdout else task.targets
        own = {h.name: flaws_in([one.compared for one in evaluation.draw(original, h, whole=True)]) for h in unscored}
        prompts = [prompt for habit in task.targets for prompt in habit.prompts.holdout[:_TARGET_PROMPTS]]
        return cls(
            task,
            holdout.habits if holdout else _rates(subject, task, own),
            neutral,
            [logits.cpu() for logits in logits_of(original, neutral)],
            Agreement.of(subject, prompts, stored),
        )

    def check(self, exported: Engine) -> Verification:
        subject, gap, tolerance = Subject(exported), self.agreement.gap(exported), self.agreement.tolerance
        found = _rates(subject, self.task, {name: one.own_flaws for name, one in self.live.items()})
        for name, live in self.live.items():
            counts = [side.marker_rate * side.prompts for side in (found[name], live)]
            # Rounding sends some replies another way, so the two counts differ like two samples.
            if gap > tolerance or abs(counts[0] - counts[1]) > 2 + 3 * math.sqrt(sum(counts)):
                raise DeburrError(
                    "the export disagrees with the edit that was searched, and was not kept: KL between them is "
                    f"{gap:.4g} (allowed: {tolerance:.4g}), and their marker rates are "
                    f"{found[name].marker_rate:.0%} and {live.marker_rate:.0%}. The study is intact."
                )
        highest = max(found.values(), key=lambda one: one.rate)
        return Verification(
            rate=highest.rate,
            rates={name: one.rate for name, one in found.items()},
            marker_rate=highest.marker_rate,
            kl=mean_kl(compare(subject, self.neutral, self.original_logits)),
            kl_from_live_edit=gap,
        )


def _rates(subject: Subject, task: Task, own_flaws: Mapping[str, int]) -> dict[str, Rates]:
    evaluation = Evaluation(subject.engine, task, "holdout")
    return {habit.name: rates(evaluation.draw(subject, habit), own_flaws[habit.name]) for habit in task.targets}
