"""Reductions over the vocabulary, straight from the model's own dtype."""

from typing import Any

import numpy as np
from numba import prange

from deburr.engine.cpu.arrays import IMPOSSIBLE, LANES
from deburr.engine.cpu.simd import any_less, exp, fma, helper, kernel, lane, load, max_all, maximum, splat, sum_all


@helper
def _logit(logits: Any, at: int) -> Any:
    return maximum(load(logits, at), splat(IMPOSSIBLE))


@helper
def _peak(logits: Any, start: int) -> Any:
    peak = splat(IMPOSSIBLE)
    for at in range(start, start + logits.shape[1], LANES):
        peak = maximum(peak, load(logits, at))
    return max_all(peak)


@kernel
def top_tokens(scores: Any, tokens: Any, logits: Any, normalise: bool) -> None:
    """Each row's best tokens, the lowest id first among equals. A row that is not finite gets a NaN score."""
    width, last = logits.shape[1], tokens.shape[1] - 1
    for row in prange(len(logits)):
        start, poison = np.intp(row) * width, splat(0.0)
        for place in range(last + 1):
            scores[row, place], tokens[row, place] = -np.inf, 0
        for at in range(0, width, LANES):
            block = _logit(logits, start + at)
            poison = fma(block, splat(0.0), poison)
            if any_less(splat(scores[row, last]), block):
                for offset in range(LANES):
                    score, place = lane(block, offset), last
                    if score > scores[row, last]:
                        while place and scores[row, place - 1] < score:
                            scores[row, place], tokens[row, place] = scores[row, place - 1], tokens[row, place - 1]
                            place -= 1
                        scores[row, place], tokens[row, place] = score, at + offset
        shift = np.float64(lane(sum_all(poison), 0))
        if normalise:
            total = splat(0.0)
            for at in range(start, start + width, LANES):
                total = total + exp(load(logits, at) - splat(scores[row, 0]))
            shift += scores[row, 0] + np.log(np.float64(lane(sum_all(total), 0)))
        for place in range(last + 1):
            scores[row, place] -= shift


@kernel
def divergences(out: Any, reference: Any, candidate: Any) -> None:
    """KL(reference || candidate) for each row of logits."""
    width = reference.shape[1]
    for row in prange(len(reference)):
        start = np.intp(row) * width
        reference_peak, candidate_peak = _peak(reference, start), _peak(candidate, start)
        p_total = q_total = gap = splat(0.0)
        for at in range(start, start + width, LANES):
            p, q = _logit(reference, at) - reference_peak, _logit(candidate, at) - candidate_peak
            weight = exp(p)
            p_total, q_total, gap = p_total + weight, q_total + exp(q), fma(weight, p - q, gap)
        p_sum = np.float64(lane(sum_all(p_total), 0))
        out[row] = lane(sum_all(gap), 0) / p_sum + np.log(lane(sum_all(q_total), 0) / p_sum)
