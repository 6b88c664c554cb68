"""Matrix products in bfloat16 for processors with AVX-512 BF16.

A decode step waits for its weights about a third of the time. This kernel fetches the next panel while it
multiplies the current one. It can transpose each panel as it goes, so a packed copy of the model is optional.
Arrays of float32 here hold pairs of bfloat16. Every output adds up its pairs in index order.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding
from numba import config, prange

from deburr.engine.cpu.arrays import LANES
from deburr.engine.cpu.simd import dot_pairs, helper, kernel, load, prefetch, splat, store, store4, transpose

PANEL = 4 * LANES  # outputs computed together
_TILE = 6  # rows computed together: with the panel, 24 of the 32 registers
_BLOCK = 1024  # pairs per panel at a time, to stay in the second-level cache


@cache
def available() -> bool:
    """With AMX, oneDNN's own kernels are several times faster."""
    features = binding.get_host_cpu_features()
    return bool(features.get("avx512bf16") and not features.get("amx-bf16") and config.CPU_NAME is None)


@helper
def _load4(source: Any, at: int) -> Any:
    return load(source, at), load(source, at + 16), load(source, at + 32), load(source, at + 48)


@helper
def _dot4(inputs: Any, at: int, weights: Any, sums: Any) -> Any:
    pair = splat(inputs[np.uintp(at)])
    return (
        dot_pairs(pair, weights[0], sums[0]),
        dot_pairs(pair, weights[1], sums[1]),
        dot_pairs(pair, weights[2], sums[2]),
        dot_pairs(pair, weights[3], sums[3]),
    )


@helper
def _six_rows(sums: Any, at: int, inputs: Any, row: int, stride: int, panel: Any, count: int, ahead: Any) -> None:
    source, fetched, step = ahead
    a, b, c = _load4(sums, at), _load4(sums, at + PANEL), _load4(sums, at + 2 * PANEL)
    d, e, f = _load4(sums, at + 3 * PANEL), _load4(sums, at + 4 * PANEL), _load4(sums, at + 5 * PANEL)
    for pair in range(count):
        prefetch(source, fetched + pair * step)
        weights, x = _load4(panel, pair * PANEL), row + pair
        a, b = _dot4(inputs, x, weights, a), _dot4(inputs, x + stride, weights, b)
        c, d = _dot4(inputs, x + 2 * stride, weights, c), _dot4(inputs, x + 3 * stride, weights, d)
        e, f = _dot4(inputs, x + 4 * stride, weights, e), _dot4(inputs, x + 5 * stride, weights, f)
    store4(sums, at, LANES, a)
    store4(sums, at + PANEL, LANES, b)
    store4(sums, at + 2 * PANEL, LANES, c)
    store4(sums, at + 3 * PANEL, LANES, d)
    store4(sums, at + 4 * PANEL, LANES, e)
    store4(sums, at + 5 * PANEL, LANES, f)


@helper
def _two_rows(sums: Any, at: int, inputs: Any, row: int, stride: int, panel: Any, count: int, ahead: Any) -> None:
    source, fetched, step = ahead
    a, b = _load4(sums, at), _load4(sums, at + PANEL)
    for pair in range(count):
        for line in range(0, step, LANES):
            prefetch(source, fetched + pair * step + line)
        weights = _load4(panel, pair * PANEL)
        a, b = _dot4(inputs, row + pair, weights, a), _dot4(inputs, row + pair + stride, weights, b)
    store4(sums, at, LANES, a)
    store4(sums, at + PANEL, LANES, b)


@kernel
def product(out: Any, inputs: Any, rows: int, weights: Any, bias: Any, packed: bool, threads: int) -> None:
    """out [rows, outputs] = inputs [rows, pairs] times three weights [outputs, pairs], side by side, plus bias.

    A packed weight has each panel transposed already.
    """
    pairs, outputs = weights[0].shape[1], len(bias)
    tiles = -(-rows // _TILE)
    units = tiles * (outputs // PANEL)
    workspace = np.empty((threads, (min(pairs, _BLOCK) + rows + 2) * PANEL), np.float32)
    for thread in prange(threads):
        scratch = workspace[thread]
        panel = scratch[-(scratch.ctypes.data // 4) % LANES :]  # aligned to a cache line
        sums = panel[min(pairs, _BLOCK) * PANEL :]
        share: Any = np.intp(thread)
        begin, end = units * share // threads, units * (share + 1) // threads
        for column in range(begin // tiles, -(-end // tiles)):
            first, last = max(begin - column * tiles, 0) * _TILE, min((end - column * tiles) * _TILE, rows)
            part, start = 0, column * PANEL
            while start >= len(weights[part]):
                part, start = part + 1, start - len(weights[part])
            weight = weights[part]
            for row in range(first, last + 1):
                store4(sums, row * PANEL, LANES, _load4(bias, column * PANEL))
            for block in range(0, pairs, _BLOCK):
                count = min(_BLOCK, pairs - block)
                ready = weight.reshape(-1)[start * pairs + block * PANEL :] if packed else panel
                for output in range(0, 0 if packed else PANEL, LANES):
                    for pair in range(0, count, LANES):
                        transpose(
                            panel, pair * PANEL + output, PANEL, weight, (start + output) * pairs + block + pair, pairs
                        )
                # The next panel follows this one in memory, and is fetched evenly over this one's passes.
                passes = (last - first) // _TILE + ((last - first) % _TILE + 1) // 2
                fetched, step, row = (start + PANEL) * pairs + block * PANEL, -(-PANEL // max(passes, 1)), first
                while row < last:
                    at, ahead = row * pairs + block, (weight, fetched, step)
                    if last - row >= _TILE:
                        _six_rows(sums, row * PANEL, inputs, at, pairs, ready, count, ahead)
                        row += _TILE
                    else:
                        _two_rows(sums, row * PANEL, inputs, at, pairs if row + 1 < last else 0, ready, count, ahead)
                        row += 2
                    fetched += count * step
            for row in range(first, last):
                for at in range(0, PANEL, LANES):
                    store(out, row * outputs + column * PANEL + at, load(sums, row * PANEL + at))
