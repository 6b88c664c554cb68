"""The planner: picks a batch size on every call, and backs off without losing finished work."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from deburr.batching.ladder import rung_within
from deburr.batching.lessons import Capacity, Pace
from deburr.batching.memory import free_host_bytes, parse_size, resident_bytes
from deburr.batching.oom import is_out_of_memory, release_memory
from deburr.errors import InputError, MemoryExhausted

Finish = Callable[[int, Any], None]
Work = Callable[[list[int], int, Finish], float | None]
Estimate = Callable[[int], tuple[int, int]]
log = logging.getLogger(__name__)

_CLASSES_PER_DOUBLING = 2
_USABLE_SHARE = 0.85
_CACHE_SHARE = 0.5
_PACES_KEPT = 256
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Attempt:
    """One batch that was tried."""

    key: Hashable
    size: int
    fitted: bool


def require_positive(name: str, value: int | None) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")


def _length(item: object) -> int:
    return len(item) if isinstance(item, Sized) and getattr(item, "ndim", None) != 0 else 1


@dataclass(eq=False)
class _Call:
    work: Work
    weights: Sequence[int]
    key: Hashable
    waves: int
    batch_size: int | None
    enough: int | None
    estimate: Estimate | None
    describe: Callable[[int], str]
    error: str = ""  # what the last failed attempt said

    def __post_init__(self) -> None:
        self.results: dict[int, Any] = {}
        self.pending = sorted(range(len(self.weights)), key=self.weights.__getitem__)  # the heaviest is taken first

    def attempt(self, size: int) -> float | None:
        """The work done, or None if memory ran out. Returning ends the exception's hold on the failed tensors."""
        batch = self.pending[: -size * self.waves - 1 : -1]
        try:
            return self.work(batch, size, self.results.__setitem__) or sum(self.weights[index] for index in batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.error = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(": .")
            return None
        finally:
            self.pending[-len(batch) :] = [index for index in reversed(batch) if index not in self.results]


class BatchPlanner:
    """Runs a function over items in the largest batches that fit.

    `batch_size` is a ceiling. `max_memory` bounds what `used_bytes` reports, by default the process's resident
    memory. `wait` is how many seconds to wait for memory when a single item does not fit.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        max_memory: int | str | None = None,
        wait: float = 0.0,
        *,
        on_attempt: Callable[[Attempt], None] | None = None,
    ) -> None:
        require_positive("batch_size", batch_size)
        if not 0 <= wait < math.inf:
            raise InputError(f"wait must be a number of seconds, not {wait!r}")
        self.batch_size = batch_size
        self.max_memory = None if max_memory is None else parse_size(max_memory)
        self.wait = wait
        self.on_attempt = on_attempt
        self.follows_clock = True  # a smaller batch is taken if it proves faster
        self.free_bytes: Callable[[], int] = free_host_bytes
        self.used_bytes: Callable[[], int] = resident_bytes
        self._capacities: dict[Hashable, dict[int, Capacity]] = defaultdict(dict)
        self._paces: dict[Hashable, Pace] = {}
        self._caches: list[Callable[[], None]] = []
        self._starved: set[_Call] = set()  # had to drop the caches, which must not fill up again under them

    def map[Item, Result](
        self,
        fn: Callable[[list[Item]], Sequence[Result]],
        items: Sequence[Item],
        key: Hashable = "default",
        *,
        weight: Callable[[Item], int] = _length,
        item_bytes: Callable[[Item], int] | None = None,
    ) -> list[Result]:
        """`fn` over batches of `items`. Results come back in input order, each computed once."""
        items = list(items)

        def work(indices: list[int], size: int, finish: Finish) -> None:
            results = list(fn([items[index] for index in indices]))
            if len(results) != len(indices):
                raise ValueError(f"the function returned {len(results)} results for {len(indices)} items")
            for index, result in zip(indices, results):
                finish(index, result)

        estimate = None if item_bytes is None else lambda index: (0, item_bytes(items[index]))
        return self.run(work, [weight(item) for item in items], key, estimate=estimate)

    def run(
        self,
        work: Work,
        weights: Sequence[int],
        key: Hashable,
        *,
        waves: int = 1,
        batch_size: int | None = None,
        enough: int | None = None,
        estimate: Estimate | None = None,
        shrink: Callable[[], bool] | None = None,
        describe: Callable[[int], str] = "index {}".format,
    ) -> list[Any]:
        """The general form of `map`, for work that finishes items one by one.

        `work(indices, size, finish)` gets up to `waves` batches' worth of items, keeps at most `size` in flight,
        calls `finish(index, result)` for each, and may return how much work that was. `estimate(index)` gives the
        bytes that the item's batch needs whatever its size, and those that the item adds. `shrink()` makes one item
        cheaper, if it can. `describe(index)` names an item that does not fit. A batch of over `enough` items is no
        faster, so that is the ceiling where none is set.
        """
        require_positive("batch_size", batch_size)
        call = _Call(work, weights, key, waves, batch_size, enough, estimate, describe)
        for capacity in self._capacities[key].values():
            capacity.calls += 1
        deadline = None
        try:
            while call.pending:
                smallest_failed = self._next_batch(call)
                if smallest_failed is None:
                    deadline = None
                    continue
                self._starved.add(call)
                if not (self.drop_caches() or (shrink is not None and shrink())):
                    deadline = self._await_memory(call, deadline, predicted=smallest_failed == "predicted")
        finally:
            self._starved.discard(call)
        return [call.results[index] for index in range(len(weights))]

    def _next_batch(self, call: _Call) -> Literal["predicted", "raised"] | None:
        """Tries one batch and learns from it. Says how we know, if not even one item fits."""
        total, heaviest = len(call.weights), call.pending[-1]
        load = round(_CLASSES_PER_DOUBLING * math.log2(max(call.weights[heaviest], 1)))
        capacity, pace = self._capacity(call.key, load), self._pace((call.key, load, total))
        ceiling = min(filter(None, (call.batch_size, self.batch_size)), default=call.enough or total)
        room = self._room_for(call, min(ceiling, len(call.pending)))
        if not room:
            return "predicted"
        size = rung_within(total, min(capacity.size(total), ceiling, room))
        size = size if call.batch_size or not self.follows_clock else pace.size(total, size)
        live, started = min(size, len(call.pending)), time.perf_counter()
        work = call.attempt(live)
        self._announce(Attempt(call.key, live, work is not None))
        if work is not None:
            capacity.fitted(live)
            pace.record(size, work if live == size else 0, time.perf_counter() - started)
            return None
        release_memory()
        if live == 1:
            return "raised"
        capacity.failed(live)
        return None

    def headroom(self) -> int:
        """Bytes that may still be taken."""
        free = self.free_bytes()
        return free if self.max_memory is None else min(free, self.max_memory - self.used_bytes())

    def allow_cache(self, size: int, drop: Callable[[], None]) -> bool:
        """Ask to keep `size` bytes only for speed. `drop` is called if the memory is needed back."""
        allowed = not self._starved and size <= _CACHE_SHARE * self.headroom()
        if allowed and drop not in self._caches:
            self._caches.append(drop)
        return allowed

    def drop_caches(self) -> bool:
        caches, self._caches = self._caches, []
        for drop in caches:
            drop()
        release_memory()
        return bool(caches)

    def _announce(self, attempt: Attempt) -> None:
        if not attempt.fitted:
            log.info("Out of memory in %s at batch size %d; backing off", attempt.key, attempt.size)
        if self.on_attempt is not None:
            self.on_attempt(attempt)

    def _capacity(self, key: Hashable, load: int) -> Capacity:
        known = self._capacities[key]
        if load not in known:
            limited = [other for other in known if known[other].fails is not None]
            nearest = min(limited, key=lambda other: abs(other - load), default=None)
            known[load] = (
                Capacity()
                if nearest is None
                else known[nearest].scaled(2 ** ((nearest - load) / _CLASSES_PER_DOUBLING))
            )
        return known[load]

    def _pace(self, key: Hashable) -> Pace:
        if key not in self._paces and len(self._paces) >= _PACES_KEPT:
            del self._paces[next(iter(self._paces))]
        return self._paces.setdefault(key, Pace())

    def _room_for(self, call: _Call, wanted: int) -> int:
        """How many of the next items are predicted to fit; no limit if the wanted number does."""
        estimate = call.estimate
        if estimate is None:
            return _NO_LIMIT

        def fitting() -> int:
            budget, fixed, total = _USABLE_SHARE * self.headroom(), 0, 0
            for count, (own_fixed, each) in enumerate(map(estimate, islice(reversed(call.pending), wanted))):
                fixed, total = max(fixed, own_fixed), total + each
                if fixed + total > budget:
                    return count
            return _NO_LIMIT

        if fitting() == _NO_LIMIT:
            return _NO_LIMIT
        release_memory()
        return fitting()

    def _await_memory(self, call: _Call, deadline: float | None, predicted: bool) -> float:
        index = call.pending[-1]
        cause = call.error
        if predicted and call.estimate is not None:
            cause = f"it needs about {_amount(sum(call.estimate(index)) / _USABLE_SHARE)}"
        problem = f"not even one item of {call.key} fits ({call.describe(index)}): {cause}"
        if predicted and self.max_memory is not None and self.max_memory - self.used_bytes() < self.free_bytes():
            raise MemoryExhausted(  # waiting cannot lift the user's own limit
                f"{problem}, and {_amount(self.used_bytes())} of the {_amount(self.max_memory)} that max_memory "
                "allows is in use. Raise max_memory."
            )
        problem += f", and {_amount(self.free_bytes())} is free" * predicted
        if deadline is None:
            deadline = time.monotonic() + self.wait
            if self.wait:
                log.warning("Waiting up to %g s for memory: %s", self.wait, problem)
        if time.monotonic() >= deadline:
            raise MemoryExhausted(
                f"Out of memory: {problem}. Free some memory, or use shorter prompts or a smaller model."
            )
        time.sleep(min(1.0, self.wait / 10))
        return deadline


def _amount(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e7 else f"{size:,.0f} bytes"
