"""Matrix products for processors with AVX2 or AVX-512. Every output adds up its terms in index order.

A panel of weights is read transposed: either as it is used, or packed beforehand in its own memory. A decode step
would wait for its weights a third of the time, so the next panel is fetched while this one is multiplied.
Inputs and weights are arrays of float32. Where the outputs are bfloat16, each of those holds a pair of bfloat16.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from numba import config, prange

from deburr.engine.cpu.arrays import LANES
from deburr.engine.cpu.simd import dot, helper, kernel, load, prefetch, splat, store, store4, transpose

_has = binding.get_host_cpu_features().get
_WIDE = bool(_has("avx512f"))
PANEL = 4 * LANES if _WIDE else LANES  # outputs computed together
_TILE = 6  # rows computed together: with the panel, three quarters of the registers
_BLOCK = 1024  # of each row at a time, to stay in the second-level cache


@cache
def available(dtype: torch.dtype) -> bool:
    """With AMX, oneDNN's own bfloat16 kernels are several times faster."""
    suited = {torch.float32: _has("avx2") and _has("fma"), torch.bfloat16: _has("avx512bf16") and not _has("amx-bf16")}
    return bool(suited.get(dtype)) and config.CPU_NAME is None


@helper
def _load(source: Any, at: int) -> Any:
    """One row of a panel."""
    if not _WIDE:
        return load(source, at)
    return load(source, at), load(source, at + 16), load(source, at + 32), load(source, at + 48)


@helper
def _store(target: Any, at: int, values: Any) -> None:
    if _WIDE:
        store4(target, at, LANES, values)
    else:
        store(target, at, values)


@helper
def _dot(like: Any, inputs: Any, at: int, weights: Any, sums: Any) -> Any:
    pair = splat(inputs[np.uintp(at)])
    if not _WIDE:
        return dot(like, pair, weights, sums)
    return (
        dot(like, pair, weights[0], sums[0]),
        dot(like, pair, weights[1], sums[1]),
        dot(like, pair, weights[2], sums[2]),
        dot(like, pair, weights[3], sums[3]),
    )


@helper
def _six_rows(
    like: Any, sums: Any, at: int, inputs: Any, row: int, stride: int, panel: Any, count: int, ahead: Any
) -> None:
    source, fetched, step = ahead
    a, b, c = _load(sums, at), _load(sums, at + PANEL), _load(sums, at + 2 * PANEL)
    d, e, f = _load(sums, at + 3 * PANEL), _load(sums, at + 4 * PANEL), _load(sums, at + 5 * PANEL)
    for pair in range(count):
        prefetch(source, fetched + pair * step)
        weights, x = _load(panel, pair * PANEL), row + pair
        a, b = _dot(like, inputs, x, weights, a), _dot(like, inputs, x + stride, weights, b)
        c, d = _dot(like, inputs, x + 2 * stride, weights, c), _dot(like, inputs, x + 3 * stride, weights, d)
        e, f = _dot(like, inputs, x + 4 * stride, weights, e), _dot(like, inputs, x + 5 * stride, weights, f)
    _store(sums, at, a)
    _store(sums, at + PANEL, b)
    _store(sums, at + 2 * PANEL, c)
    _store(sums, at + 3 * PANEL, d)
    _store(sums, at + 4 * PANEL, e)
    _store(sums, at + 5 * PANEL, f)


@helper
def _two_rows(
    like: Any, sums: Any, at: int, inputs: Any, row: int, stride: int, panel: Any, count: int, ahead: Any
) -> None:
    source, fetched, step = ahead
    a, b = _load(sums, at), _load(sums, at + PANEL)
    for pair in range(count):
        for line in range(0, step, LANES):
            prefetch(source, fetched + pair * step + line)
        weights = _load(panel, pair * PANEL)
        a, b = _dot(like, inputs, row + pair, weights, a), _dot(like, inputs, row + pair + stride, weights, b)
    _store(sums, at, a)
    _store(sums, at + PANEL, b)


@helper
def _transposed(target: Any, source: Any, start: int, stride: int, rows: int, columns: int) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            transpose(target, column * rows + row, rows, source, start + row * stride + column, stride)


@helper
def _to_cache_line(scratch: Any) -> Any:
    return -np.int64(scratch.ctypes.data // 4) % LANES


@kernel
def repack(weight: Any, packed: Any, wanted: bool, threads: int) -> None:
    """Transposes each panel in place, or back. `packed[0]` changes with it, so that no interrupt comes between."""
    width, panels = weight.shape[1], len(weight) // PANEL
    workspace = np.empty((threads, width * PANEL + LANES), np.float32)
    rows, columns = (PANEL, width) if wanted else (width, PANEL)
    for thread in prange(threads):
        scratch = workspace[thread][_to_cache_line(workspace[thread]) :]
        share: Any = np.intp(thread)
        for panel in range(panels * share // threads, panels * (share + 1) // threads):
            start = panel * PANEL * width
            for at in range(0, PANEL * width, LANES):
                store(scratch, at, load(weight, start + at))
            _transposed(weight.reshape(-1)[start:], scratch, 0, columns, rows, columns)
    packed[0] = wanted


@helper
def _panel(out: Any, scratch: Any, inputs: Any, rows: Any, weights: Any, bias: Any, column: int) -> None:
    """The outputs from `column` on, for a range of rows."""
    (first, last), (flat, width, start, packed) = rows, weights
    sums = scratch[_BLOCK * PANEL :]
    for row in range(last - first + 1):
        _store(sums, row * PANEL, _load(bias, column))
    # The next panel follows this one in memory, and is fetched evenly over this one's passes.
    passes = (last - first) // _TILE + ((last - first) % _TILE + 1) // 2
    fetched, step = (start + PANEL) * width, -(-PANEL // passes)
    for block in range(0, width, _BLOCK):
        count, row = min(_BLOCK, width - block), first
        panel = flat[start * width + block * PANEL :] if packed else scratch
        if not packed:
            _transposed(panel, flat, start * width + block, width, PANEL, count)
        while row < last:
            to, at, ahead = (row - first) * PANEL, row * width + block, (flat, fetched, step)
            if last - row >= _TILE:
                _six_rows(out, sums, to, inputs, at, width, panel, count, ahead)
                row += _TILE
            else:
                _two_rows(out, sums, to, inputs, at, width if row + 1 < last else 0, panel, count, ahead)
                row += 2
            fetched += count * step
    for row in range(first, last):
        _store(out, row * len(bias) + column, _load(sums, (row - first) * PANEL))


@kernel
def product(out: Any, inputs: Any, bounds: Any, weights: Any, packed: Any, bias: Any, threads: int) -> None:
    """out [rows, outputs] = inputs [rows, width] times three weights [outputs, width], side by side, plus bias.

    Rows from `bounds[n]` to `bounds[n + 1]` use the n-th set of outputs that the weights hold, as experts do.
    """
    columns, units = len(bias) // PANEL, 0
    for group in range(len(bounds) - 1):
        units += -(-(bounds[group + 1] - bounds[group]) // _TILE) * columns
    workspace = np.empty((threads, (_BLOCK + bounds[-1] + 2) * PANEL), np.float32)
    for thread in prange(threads):
        scratch = workspace[thread][_to_cache_line(workspace[thread]) :]
        share: Any = np.intp(thread)
        begin, end = units * share // threads, units * (share + 1) // threads
        for group in range(len(bounds) - 1):
            tiles = -(-(bounds[group + 1] - bounds[group]) // _TILE)
            for column in range(max(begin, 0) // max(tiles, 1), min(-(-end // tiles), columns) if tiles else 0):
                first = bounds[group] + max(begin - column * tiles, 0) * _TILE
                last = min(bounds[group] + (end - column * tiles) * _TILE, bounds[group + 1])
                part, start = 0, (group * columns + column) * PANEL
                while start >= len(weights[part]):
                    part, start = part + 1, start - len(weights[part])
                if first < last:
                    weight = weights[part].reshape(-1), weights[part].shape[1], start, packed[part]
                    _panel(out, scratch, inputs, (first, last), weight, bias, column * PANEL)
            begin, end = begin - tiles * columns, end - tiles * columns
