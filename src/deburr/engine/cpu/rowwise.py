"""Chains of small per-token operations, each done in one pass. Widths are whole vectors."""

from typing import Any

import numpy as np
from numba import prange

from deburr.engine.cpu.arrays import LANES
from deburr.engine.cpu.simd import exp, fma, helper, kernel, lane, load, splat, store, sum_all


@helper
def _inverse_rms(source: Any, start: int, width: int, epsilon: float) -> Any:
    squares = splat(0.0)
    for at in range(start, start + width, LANES):
        squares = fma(load(source, at), load(source, at), squares)
    return splat(1 / np.sqrt(lane(sum_all(squares), 0) / width + epsilon))


@kernel
def rms_norm(out: Any, rows: Any, gain: Any, epsilon: float) -> None:
    width = len(gain)
    for row in prange(rows.size // width):
        start = np.intp(row) * width
        scale = _inverse_rms(rows, start, width, epsilon)
        for at in range(0, width, LANES):
            store(out, start + at, load(rows, start + at) * scale * load(gain, at))


@kernel
def silu_gate(out: Any, gate_and_up: Any) -> None:
    width = out.shape[-1]
    for row in prange(out.size // width):
        start = np.intp(row) * width
        for at in range(start, start + width, LANES):
            gate, up = load(gate_and_up, start + at), load(gate_and_up, start + width + at)
            store(out, at, gate * up / (splat(1.0) + exp(splat(0.0) - gate)))


@kernel
def weighted_sums(out: Any, rows: Any, places: Any, weights: Any) -> None:
    """out[n] is the sum over k of weights[n, k] times the row that `places`, of the same size, names."""
    width, count = out.shape[1], weights.shape[1]
    for index in prange(len(out)):
        row = np.intp(index)
        for at in range(0, width, LANES):
            total = splat(0.0)
            for term in range(count):
                total = fma(splat(weights[row, term]), load(rows, places[row * count + term] * width + at), total)
            store(out, row * width + at, total)


@helper
def _rotate(
    out: Any, target: int, heads: Any, source: int, cos: Any, sin: Any, angle: int, gain: Any, epsilon: float
) -> None:
    """One head's optional RMS norm (where epsilon is not negative) and its rotary embedding."""
    half = len(gain) // 2
    scale = _inverse_rms(heads, source, 2 * half, epsilon) if epsilon >= 0 else splat(1.0)
    for at in range(0, half, LANES):
        low = load(heads, source + at) * scale * load(gain, at)
        high = load(heads, source + half + at) * scale * load(gain, half + at)
        store(out, target + at, low * load(cos, angle + at) - high * load(sin, angle + at))
        store(out, target + half + at, high * load(cos, angle + half + at) + low * load(sin, angle + half + at))


@kernel
def rotate_and_cache(
    queries: Any,  # out: [tokens, heads, width]
    keys: Any,  # out: [key heads, slots, width]
    values: Any,  # out: as keys
    projected: Any,  # [tokens, (heads + 2 * key heads) * width]
    cos: Any,  # [tokens, width]
    sin: Any,
    slots: Any,  # [tokens]
    query_gain: Any,
    key_gain: Any,
    epsilon: float,
) -> None:
    heads, width = queries.shape[1], queries.shape[2]
    key_heads, capacity = keys.shape[0], keys.shape[1]
    for index in prange(len(slots)):
        token = np.intp(index)
        source, angle = token * (heads + 2 * key_heads) * width, token * width
        for head in range(heads):
            target = (token * heads + head) * width
            _rotate(queries, target, projected, source + head * width, cos, sin, angle, query_gain, epsilon)
        for head in range(key_heads):
            target, key = (head * capacity + slots[token]) * width, source + (heads + head) * width
            _rotate(keys, target, projected, key, cos, sin, angle, key_gain, epsilon)
            for at in range(0, width, LANES):
                store(values, target + at, load(projected, key + key_heads * width + at))


@kernel
def subtract_projection(rows: Any, basis: Any, strengths: Any, scale: Any, bias: Any) -> None:
    """In place: y = scale * (z - basisᵀ (strengths * basis z)) + bias, where z = y - bias."""
    rank, width = basis.shape
    workspace = np.empty((rows.size // width, rank), np.float32)
    for row in prange(len(workspace)):
        start, amounts = np.intp(row) * width, workspace[row]
        for axis in range(rank):
            product = splat(0.0)
            for at in range(0, width, LANES):
                product = fma(load(rows, start + at) - load(bias, at), load(basis, axis * width + at), product)
            amounts[axis] = -strengths[axis] * lane(sum_all(product), 0)
        for at in range(0, width, LANES):
            result = load(rows, start + at) - load(bias, at)
            for axis in range(rank):
                result = fma(splat(amounts[axis]), load(basis, axis * width + at), result)
            store(rows, start + at, fma(result, load(scale, at), load(bias, at)))
