"""The sampler's race, with no sorting. A token takes part if its logit is over the row's floor."""

from typing import Any

import numpy as np
from numba import prange

from deburr.engine.cpu.arrays import LANES
from deburr.engine.cpu.simd import any_less, exp, hashes, helper, kernel, lane, load, splat, sum_all, where_less
from deburr.engine.noise import LARGEST, SMALLEST, UNIT


@helper
def _weights(block: Any, peak: float, floor: float, sharpness: float) -> Any:
    return where_less(splat(floor), block, exp((block - splat(peak)) * splat(sharpness)), splat(0.0))


@helper
def _mass(logits: Any, start: int, peak: float, floor: float, sharpness: float) -> float:
    total = splat(0.0)
    for at in range(start, start + logits.shape[1], LANES):
        block = load(logits, at)
        if any_less(splat(floor), block):
            total = total + _weights(block, peak, floor, sharpness)
    return lane(sum_all(total), 0)


@helper
def _race(logits: Any, start: int, peak: float, floor: float, sharpness: float, key: int) -> tuple[int, Any]:
    """The winner and its logit."""
    best, winner, logit = 0.0, 0, np.float32(peak)
    for at in range(0, logits.shape[1], LANES):
        block = load(logits, start + at)
        if any_less(splat(floor), block):
            weights, uniforms = _weights(block, peak, floor, sharpness), hashes(key, np.uint32(at)) * splat(UNIT)
            # A variate is never under its uniform, so most blocks need no logarithm.
            if any_less(splat(best) * uniforms, weights):
                for offset in range(LANES):
                    uniform = min(max(lane(uniforms, offset), SMALLEST), LARGEST)
                    if best * uniform < lane(weights, offset):
                        score = lane(weights, offset) / -np.log1p(-uniform)
                        if score > best:
                            best, winner, logit = score, at + offset, lane(block, offset)
    return winner, logit


@kernel
def draw(tokens: Any, logits: Any, peaks: Any, floors: Any, keys: Any, sharpness: float, top_p: float) -> None:
    for row in prange(len(logits)):
        start, peak = np.intp(row) * logits.shape[1], peaks[row]
        winner, logit = _race(logits, start, peak, floors[row], sharpness, keys[row])
        if top_p < 1:
            nucleus = top_p * _mass(logits, start, peak, floors[row], sharpness)
            # A winner outside the nucleus shows that no weaker token is inside, so it becomes the floor.
            while logit < peak and _mass(logits, start, peak, logit, sharpness) >= nucleus:
                winner, logit = _race(logits, start, peak, logit, sharpness, keys[row])
        tokens[row] = winner
