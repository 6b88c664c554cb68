"""Causal attention over a slot cache, reading keys where they lie.

A tile is four query vectors that share a key head: the heads of one group, then the next token's. Scores are held
as vectors of four queries by four keys, aligned to absolute positions. A masked key adds an exact zero, so a query's
result is the same in a decode step, a prefill chunk or a draft.
"""

from typing import Any

import numpy as np
from numba import prange

from deburr.engine.cpu.arrays import LANES
from deburr.engine.cpu.simd import (
    exp,
    fma,
    helper,
    kernel,
    load,
    max_fours,
    maximum,
    prefetch,
    splat,
    store,
    store4,
    sum_each,
    sum_fours,
    where_less,
)
from deburr.model.residence import CACHE_LINE

_MASKED = -1e30
_KEYS_AHEAD = 24
_KEY_OF_LANE = np.arange(LANES, dtype=np.float32) % 4
# Offsets into a thread's scratch memory.
_LAST, _SINK, _TOTAL, _QUERIES = 0, LANES, 2 * LANES, 3 * LANES


@helper
def _fma4(scale: Any, values: Any, sums: Any) -> Any:
    return (
        fma(scale, values[0], sums[0]),
        fma(scale, values[1], sums[1]),
        fma(scale, values[2], sums[2]),
        fma(scale, values[3], sums[3]),
    )


@helper
def _fetch(cached: Any, base: int, slots: Any, first: int, end: int) -> None:
    width = cached.shape[2]
    for key in range(first, end):
        for at in range(0, width, CACHE_LINE // cached.itemsize):
            prefetch(cached, (base + slots[key]) * width + at)


@helper
def _score_block(scratch: Any, keys: Any, k0: int, k1: int, k2: int, k3: int, width: int) -> Any:
    zero = splat(0.0)
    a = b = c = d = (zero, zero, zero, zero)
    for at in range(0, width, LANES):
        block = (load(keys, k0 + at), load(keys, k1 + at), load(keys, k2 + at), load(keys, k3 + at))
        a = _fma4(load(scratch, _QUERIES + at), block, a)
        b = _fma4(load(scratch, _QUERIES + width + at), block, b)
        c = _fma4(load(scratch, _QUERIES + 2 * width + at), block, c)
        d = _fma4(load(scratch, _QUERIES + 3 * width + at), block, d)
    return sum_each(a + b + c + d)


@helper
def _weigh(
    scratch: Any,
    weights: Any,
    keys: Any,
    values: Any,
    base: int,
    slots: Any,
    first: int,
    last: int,
    window: int,
    softcap: float,
    cold: bool,
) -> None:
    """Fills `weights` with the tile's unnormalised softmax, and scratch with its totals."""
    width = keys.shape[2]
    newest = load(scratch, _LAST)
    oldest = newest - splat(window - 1)
    sinks = peak = load(scratch, _SINK)
    if cold:  # a decode step reads each key once, from main memory, and would spend most of its time waiting
        _fetch(keys, base, slots, first, min(first + _KEYS_AHEAD, last + 1))
    for at in range(first, last + 1, 4):
        if cold:
            _fetch(keys, base, slots, at + _KEYS_AHEAD, min(at + _KEYS_AHEAD + 4, last + 1))
            _fetch(values, base, slots, at, min(at + 4, last + 1))
        scores = _score_block(
            scratch,
            keys,
            (base + slots[at]) * width,
            (base + slots[min(at + 1, last)]) * width,
            (base + slots[min(at + 2, last)]) * width,
            (base + slots[min(at + 3, last)]) * width,
            width,
        )
        if softcap:
            scores = splat(softcap) - splat(2 * softcap) / (exp(scores * splat(2 / softcap)) + splat(1.0))
        position = splat(at) + load(_KEY_OF_LANE, 0)
        scores = where_less(newest, position, splat(_MASKED), where_less(position, oldest, splat(_MASKED), scores))
        peak = maximum(peak, scores)
        store(weights, 4 * at, scores)
    peak = max_fours(peak)
    total = splat(0.0)
    for at in range(first, last + 1, 4):
        weight = exp(load(weights, 4 * at) - peak)
        total = total + weight
        store(weights, 4 * at, weight)
    store(scratch, _TOTAL, sum_fours(total) + exp(sinks - peak))


@helper
def _mix(mixed: Any, weights: Any, values: Any, base: int, slots: Any, first: int, last: int) -> None:
    """Fills `mixed` with each query's weighted sum of values."""
    width, zero = values.shape[2], splat(0.0)
    wide = width - width % (4 * LANES)
    for at in range(0, wide, 4 * LANES):
        a = b = c = d = (zero, zero, zero, zero)
        for key in range(first, last + 1):
            row, w = (base + slots[key]) * width + at, 4 * key - 3 * (key & 3)
            block = (load(values, row), load(values, row + 16), load(values, row + 32), load(values, row + 48))
            a = _fma4(splat(weights[np.uintp(w)]), block, a)
            b = _fma4(splat(weights[np.uintp(w + 4)]), block, b)
            c = _fma4(splat(weights[np.uintp(w + 8)]), block, c)
            d = _fma4(splat(weights[np.uintp(w + 12)]), block, d)
        store4(mixed, at, LANES, a)
        store4(mixed, width + at, LANES, b)
        store4(mixed, 2 * width + at, LANES, c)
        store4(mixed, 3 * width + at, LANES, d)
    for at in range(wide, width, LANES):
        a = (zero, zero, zero, zero)
        for key in range(first, last + 1):
            w = 4 * key - 3 * (key & 3)
            block = (splat(weights[w]), splat(weights[w + 4]), splat(weights[w + 8]), splat(weights[w + 12]))
            a = _fma4(load(values, (base + slots[key]) * width + at), block, a)
        store4(mixed, at, width, a)


@kernel
def attend(
    out: Any,  # [tokens, heads, value width]
    queries: Any,  # [tokens, heads, key width]
    keys: Any,  # [key heads, slots, key width]
    values: Any,  # [key heads, slots, value width]
    spans: Any,  # [sequences, 4]: first token, token count, tokens already cached, offset into `table`
    table: Any,  # every sequence's slots, by position
    sinks: Any,  # [heads]
    scale: float,
    softcap: float,
    window: int,
    longest: int,
    threads: int,
) -> None:
    heads, width = queries.shape[1], queries.shape[2]
    group, value_width = heads // keys.shape[0], values.shape[2]
    mixed_at = _QUERIES + 4 * width
    weights_at = mixed_at + 4 * value_width
    workspace = np.empty((threads, weights_at + 4 * longest + 3 * LANES), np.float32)
    for thread in prange(threads):
        scratch = workspace[thread]
        mixed, weights = scratch[mixed_at:], scratch[weights_at:]
        tile = 0
        for sequence in range(len(spans)):
            start, count, past = spans[sequence, 0], spans[sequence, 1] * group, spans[sequence, 2]
            slots = table[spans[sequence, 3] :]
            for key_head in range(keys.shape[0]):
                for head_query in range(0, count, 4):
                    tile += 1
                    if tile % threads != thread:
                        continue
                    for row in range(4):
                        token, member = divmod(min(head_query + row, count - 1), group)
                        head = key_head * group + member
                        for column in range(4 * row, 4 * row + 4):
                            scratch[_LAST + column] = past + token
                            scratch[_SINK + column] = sinks[head]
                        for at in range(0, width, LANES):
                            query = load(queries, ((start + token) * heads + head) * width + at)
                            store(scratch, _QUERIES + row * width + at, query * splat(scale))
                    first = max(past + head_query // group - window + 1, 0) // 4 * 4
                    last = past + min(head_query + 3, count - 1) // group
                    base = key_head * keys.shape[1]
                    _weigh(scratch, weights, keys, values, base, slots, first, last, window, softcap, head_query == 0)
                    _mix(mixed, weights, values, base, slots, first, last)
                    for row in range(min(4, count - head_query)):
                        token, member = divmod(head_query + row, group)
                        target = ((start + token) * heads + key_head * group + member) * value_width
                        for at in range(0, value_width, LANES):
                            result = load(mixed, row * value_width + at) / splat(scratch[_TOTAL + 4 * row])
                            store(out, target + at, result)
