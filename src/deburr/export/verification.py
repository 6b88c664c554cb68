"""Checks a reloaded export against the live edit, without both models in memory at once."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from deburr.edit import Subject
from deburr.engine import Engine
from deburr.engine.logits import divergences
from deburr.errors import DeburrError
from deburr.evaluation import Evaluation, mean_kl, rates
from deburr.results import Verification
from deburr.scorers.behaviour import Behaviour, with_copies_failed
from deburr.scorers.divergence import Passage, compare, logits_of

_NEUTRAL_PROMPTS, _TARGET_PROMPTS = 100, 32
# KL between two roundings of the same model.
_EXACT, _HALF_PRECISION, _QUANTISED = 1e-5, 0.02, 0.25
_SHARE_OF_EFFECT = 0.05


@dataclass(frozen=True)
class Expectation:
    """What the original and the live edit gave on the holdout."""

    target: list[list[int]]
    markers: tuple[str, ...]
    max_new_tokens: int
    marker_rate: float
    neutral: list[Passage]
    original_logits: list[Tensor]
    openings: list[Passage]
    edited_logits: list[Tensor]
    tolerance: float

    @classmethod
    def of(
        cls, evaluation: Evaluation, subject: Subject, marker_rate: float, stored: set[torch.dtype | None]
    ) -> "Expectation":
        """`stored` are the dtypes that the edited tensors are rounded to."""
        config, original = evaluation.config, Subject(evaluation.original)
        neutral = list(evaluation.divergence.passages[:_NEUTRAL_PROMPTS])
        openings = [Passage(prompt, 1) for prompt in evaluation.target[:_TARGET_PROMPTS]]
        edited = [logits.cpu() for logits in logits_of(subject, openings)]
        effect = fmean(float(divergences(*pair)[0]) for pair in zip(edited, logits_of(original, openings)))
        exact = stored | {subject.engine.model.dtype} <= {torch.float32, torch.float64}
        rounding = _QUANTISED if config.loading.quantize or None in stored else _EXACT if exact else _HALF_PRECISION
        return cls(
            evaluation.target,
            config.target.markers,
            config.max_new_tokens,
            marker_rate,
            neutral,
            [logits.cpu() for logits in logits_of(original, neutral)],
            openings,
            edited,
            rounding if rounding == _EXACT else max(rounding, _SHARE_OF_EFFECT * effect),
        )

    def check(self, exported: Engine) -> Verification:
        subject = Subject(exported)
        outcomes = Behaviour(exported, self.markers).sample(
            subject, self.target, self.max_new_tokens, key="target replies"
        )
        found = rates(with_copies_failed(self.target, outcomes))
        gap = mean_kl(compare(subject, self.openings, self.edited_logits))
        counts = [rate * len(self.target) for rate in (found.marker_rate, self.marker_rate)]
        # Rounding sends some greedy replies another way, so the two counts differ like two samples.
        if gap > self.tolerance or abs(counts[0] - counts[1]) > 2 + 3 * math.sqrt(sum(counts)):
            raise DeburrError(
                f"the export disagrees with the edit that was searched, and was not kept: KL between them is {gap:.4g} "
                f"(allowed: {self.tolerance:.4g}), and their marker rates are {found.marker_rate:.0%} and "
                f"{self.marker_rate:.0%}. The study is intact."
            )
        kl = mean_kl(compare(subject, self.neutral, self.original_logits))
        return Verification(rate=found.rate, marker_rate=found.marker_rate, kl=kl, kl_from_live_edit=gap)
