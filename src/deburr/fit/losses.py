"""What the fit minimises. Each term is a passage and a loss on its logits, so any set of them can share a pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from deburr.engine.logits import kl_divergence
from deburr.measure.passages import Passage, Phrase, Slip

_SATURATION = 0.25  # for each nat that a whole reply has moved
_BAN = 18.0  # the weight of the banned tokens' probability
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


def preferred(phrase: Phrase, original: float, temperature: float, sign: int) -> Term:
    """Makes a whole reply likelier than the original found it, or less so. The push fades as it succeeds, as in KTO."""

    def loss(logits: Tensor) -> Tensor:
        gain = phrase.logprobs(logits / temperature).sum() - original
        return softplus(-sign * _SATURATION * gain) / _SATURATION

    return Term(phrase.passage, loss)


def avoiding(passage: Passage, reference: Tensor, banned: Tensor, weight: float) -> Term:
    """The original's distributions without the banned tokens, given as rows and tokens, and otherwise as they were."""

    def loss(logits: Tensor) -> Tensor:
        where = tuple(banned.to(logits.device))
        allowed = reference.index_put(where, reference.new_tensor(-torch.inf))
        logprobs = logits.float().log_softmax(-1)
        # KL alone hardly minds the last few percent that a banned token keeps.
        return weight * kl_divergence(allowed, logits).sum() + _BAN * logprobs[where].exp().sum()

    return Term(passage, loss)


def still(passage: Passage, reference: Tensor, weight: float) -> Term:
    """Holds the distributions to the original's, the first of them most."""

    def loss(logits: Tensor) -> Tensor:
        drift = kl_divergence(reference, logits)
        return weight * (drift[0] + drift.mean()) / 2

    return Term(passage, loss)
