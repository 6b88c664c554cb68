"""What the fit minimises. Each term is a passage and a loss on its logits, so any set of them can share a pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from deburr.engine.logits import kl_divergence
from deburr.measure.passages import Passage, Phrase, Slip

_FADING = 0.92  # each taught token counts this much less than the one before


@dataclass(frozen=True)
class Aims:
    stillness: float = 20.0  # the weight of KL
    margin: float = 5.0  # the push on a phrase fades once its log-probability is under minus this


@dataclass(frozen=True)
class Term:
    passage: Passage
    loss: Callable[[Tensor], Tensor]


def unlikely(slip: Slip, margin: float) -> Term:
    def loss(logits: Tensor) -> Tensor:
        logprobs = slip.logprobs(logits)
        push = softplus(logprobs.sum() + margin)
        # A reply that still opens the same way tends to find a synonym, or to loop for want of anything to say.
        return push - torch.log1p(-0.999 * logprobs[0].exp()) if slip.opens_reply else push

    return Term(slip.passage, loss)


def taught(phrase: Phrase, temperature: float, weight: float = 1.0) -> Term:
    """The phrase was sampled at this temperature, and so will the edit be. Without it that would sharpen twice."""

    def loss(logits: Tensor) -> Tensor:
        weights = weight * _FADING ** torch.arange(phrase.length, device=logits.device)
        return -(weights * phrase.logprobs(logits / temperature)).sum()

    return Term(phrase.passage, loss)


def still(passage: Passage, reference: Tensor, weight: float) -> Term:
    """Holds the distributions to the original's, the first of them most."""

    def loss(logits: Tensor) -> Tensor:
        drift = kl_divergence(reference, logits)
        return weight * (drift[0] + drift.mean()) / 2

    return Term(passage, loss)
