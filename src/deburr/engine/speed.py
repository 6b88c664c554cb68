"""Throughput and peak memory at one fixed batch size."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from deburr.batching import is_out_of_memory
from deburr.batching.oom import release_memory
from deburr.data.chat import require_room
from deburr.engine.engine import Engine
from deburr.engine.jobs import Drawing
from deburr.engine.logits import best_tokens
from deburr.engine.rows import Rows
from deburr.engine.step import Feed


@dataclass(frozen=True)
class Speed:
    prefill: float  # tokens per second
    decode: float
    peak_bytes: int


@contextmanager
def peak_of(used_bytes: Callable[[], int]) -> Iterator[list[int]]:
    """Samples memory while the block runs. The peak is the list's one item."""
    peak, done = [used_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], used_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
        peak[0] = max(peak[0], used_bytes())
    finally:
        done.set()
        watcher.join()


def measure_speed(engine: Engine, size: int, prompt_tokens: int, steps: int) -> Speed | None:
    """With random prompts that share nothing, and replies that never end. None if the batch does not fit."""
    require_room("the prompt", prompt_tokens, steps, engine.context_length)
    release_memory()
    fixed, each = engine.memory_needed(Drawing([0] * prompt_tokens, steps, frozenset()), engine.prefill_chunk)
    if fixed + size * each > engine.planner.headroom():
        return None
    try:
        return _measure(engine, size, prompt_tokens, steps)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None


def _measure(engine: Engine, size: int, prompt_tokens: int, steps: int) -> Speed:
    runner, vocabulary = engine.runner, engine.model.get_input_embeddings().num_embeddings
    prompts = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, (size, prompt_tokens)).tolist()
    piece = runner.traits.piece or engine.prefill_chunk
    rows = max(engine.prefill_chunk // prompt_tokens, 1)
    with (
        peak_of(engine.planner.used_bytes) as peak,
        runner.session(size * (prompt_tokens + steps), rows=Rows(size, prompt_tokens + steps)),
        runner.call.packed(),
    ):
        lanes, latest = [runner.open(prompt_tokens, prompt_tokens + steps) for _ in prompts], []
        started = time.perf_counter()
        for first in range(0, size, rows):
            for start in range(0, prompt_tokens, piece):
                group = zip(lanes[first : first + rows], prompts[first : first + rows])
                logits = runner.forward([Feed(lane, prompt[start : start + piece], 1) for lane, prompt in group])
            latest += best_tokens(logits)
        read = time.perf_counter()
        for _ in range(steps):
            latest = best_tokens(runner.forward([Feed(lane, [token], 1) for lane, token in zip(lanes, latest)]))
        ended = time.perf_counter()
    return Speed(size * prompt_tokens / (read - started), size * steps / (ended - read), peak[0])
