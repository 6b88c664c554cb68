"""Draws tokens by a race: each allowed token's weight over an exponential variate, and the largest wins.

That has the distribution of the softmax. Under the same noise, a small change of logits seldom changes the winner.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deburr.decoding import Decoding
from deburr.engine import noise
from deburr.engine.cpu import arrays
from deburr.engine.logits import require_finite, top_tokens

_COLDEST = 1e-30  # its inverse is finite in float32


def drawn_tokens(logits: Tensor, keys: Sequence[int], decoding: Decoding) -> list[int]:
    """One token for each row, with that row's noise key."""
    if arrays.serves(logits):
        return _by_kernel(logits, keys, *_settings(logits, decoding))
    return checked_tokens(on_device(logits, torch.tensor(keys, device=logits.device), decoding).cpu().numpy())


def on_device(logits: Tensor, keys: Tensor, decoding: Decoding) -> Tensor:
    """The same with no wait: [2, rows], of the tokens and of each row's best score."""
    if decoding.greedy:
        best, winners = logits.max(-1)
        return torch.stack((winners.float(), best.float()))
    sharpness, top_k, top_p = _settings(logits, decoding)
    scores, tokens = logits.float().topk(top_k or logits.shape[1])
    weights = ((scores - scores[:, :1]) * sharpness).softmax(-1)
    if top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < top_p)
    bits = noise.hashes(keys[:, None], tokens)
    variates = -torch.log1p(-(bits.float() * noise.UNIT).clamp(noise.SMALLEST, noise.LARGEST))
    winners = tokens.gather(1, (weights / variates).argmax(-1, keepdim=True))[:, 0]
    return torch.stack((winners.float(), scores[:, 0]))


def checked_tokens(drawn: np.ndarray) -> list[int]:
    return require_finite(drawn)[0].astype(np.int64).ravel().tolist()


def _settings(logits: Tensor, decoding: Decoding) -> tuple[float, int, float]:
    top_k = decoding.top_k if decoding.top_k < logits.shape[1] else 0
    return 1 / max(decoding.temperature, _COLDEST), top_k, float(decoding.top_p)


def _by_kernel(logits: Tensor, keys: Sequence[int], sharpness: float, top_k: int, top_p: float) -> list[int]:
    from deburr.engine.cpu import sampling

    best = top_tokens(logits, top_k or 1, normalise=False)[0]
    # Tokens that tie with the k-th stay in, as in `transformers`.
    floors = np.nextafter(best[:, -1], -np.inf) if top_k else np.full(len(best), arrays.IMPOSSIBLE, np.float32)
    tokens = np.empty(len(best), np.int64)
    rows = arrays.logit_rows(logits)
    sampling.draw(tokens, rows, best[:, 0].copy(), floors, np.array(keys, np.uint32), sharpness, top_p)
    return tokens.tolist()
