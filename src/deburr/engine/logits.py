"""What is computed from rows of logits, on any device."""

import numpy as np
import torch
from torch import Tensor

from deburr.engine.cpu import arrays
from deburr.errors import NonFiniteError

_ROWS_AT_ONCE = 32  # bounds the float32 copies of a large vocabulary


def require_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NonFiniteError("The model's outputs are not finite. Try dtype float32.")
    return values


def top_tokens(logits: Tensor, count: int, normalise: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best scores (log-probabilities if `normalise`) and tokens, best first."""
    if arrays.serves(logits):
        from deburr.engine.cpu import vocabulary

        scores, tokens = np.empty((len(logits), count), np.float32), np.empty((len(logits), count), np.int64)
        vocabulary.top_tokens(scores, tokens, arrays.logit_rows(logits), normalise)
    else:
        logits = logits.float().log_softmax(-1) if normalise else logits
        best, indices = logits.max(-1, keepdim=True) if count == 1 else logits.topk(count)
        both = torch.stack((best.float(), indices.float())).cpu().numpy()  # one wait for the device, not two
        scores, tokens = both[0], both[1].astype(np.int64)
    require_finite(scores[:, 0])
    return scores, tokens


def best_tokens(logits: Tensor) -> list[int]:
    return top_tokens(logits, 1, normalise=False)[1][:, 0].tolist()


def kl_divergence(reference: Tensor, candidate: Tensor) -> Tensor:
    """KL(reference || candidate) for each row. Differentiable."""
    expected, actual = (part.float().clamp(min=arrays.IMPOSSIBLE).log_softmax(-1) for part in (reference, candidate))
    return (expected.exp() * (expected - actual)).sum(-1)


def divergences(reference: Tensor, candidate: Tensor) -> np.ndarray:
    """The same as numbers, at bounded memory."""
    if reference.shape != candidate.shape:
        raise ValueError(f"logits of shapes {tuple(reference.shape)} and {tuple(candidate.shape)} cannot be compared")
    reference = reference.to(candidate.device)
    if arrays.serves(reference) and arrays.serves(candidate):
        from deburr.engine.cpu import vocabulary

        values = np.empty(len(reference))
        vocabulary.divergences(values, arrays.logit_rows(reference), arrays.logit_rows(candidate))
    else:
        pairs = zip(reference.split(_ROWS_AT_ONCE), candidate.split(_ROWS_AT_ONCE))
        values = torch.cat([kl_divergence(*pair) for pair in pairs]).cpu().double().numpy()
    return require_finite(values).clip(min=0)
