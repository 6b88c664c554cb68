"""What real calls have taught about one kind of call at one token load."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

from deburr.batching.ladder import rung_above, rung_after_failure, rung_within

_MAX_CALLS_BETWEEN_PROBES = 16
_FIRST_PROBE_BATCHES = 64


@dataclass
class Capacity:
    """The largest size known to fit, the smallest known to fail, and when to doubt that failure."""

    fits: int = 0
    fails: int | None = None
    growing: bool = False
    calls: int = 0
    batches: int = 0
    calls_to_probe: int = 2
    batches_to_probe: int = _FIRST_PROBE_BATCHES

    def size(self, total: int) -> int:
        if self.fails is None:
            doubled = max(rung_within(total, 2 * self.fits), rung_above(total, max(self.fits, 1)))
            return doubled if self.growing else total
        if total < self.fails:
            return total
        if not self.fits:
            return rung_after_failure(total, self.fails)
        if self.calls >= self.calls_to_probe or self.batches >= self.batches_to_probe:
            return rung_above(total, max(self.fails - 1, 1))
        return rung_within(total, (self.fits + self.fails) // 2)

    def fitted(self, size: int) -> None:
        self.fits = max(self.fits, size)
        self.batches += 1
        if self.fails is not None and size >= self.fails:
            self.fails, self.growing = None, True
            self.calls_to_probe, self.batches_to_probe = 2, _FIRST_PROBE_BATCHES

    def failed(self, size: int) -> None:
        if self.fails is not None and size >= self.fails:
            self.calls_to_probe = min(2 * self.calls_to_probe, _MAX_CALLS_BETWEEN_PROBES)
            self.batches_to_probe *= 2
        else:
            self.fails = size
        if self.fits >= size:
            self.fits = 0
        self.calls = self.batches = 0

    def scaled(self, factor: float) -> Capacity:
        """A first guess for items that weigh `1 / factor` times as much."""
        fails = None if self.fails is None else max(math.ceil(self.fails * factor), 2)
        return Capacity(fits=int(self.fits * factor), fails=fails)


_SAMPLES = 3
_MEASURABLE_SECONDS = 0.005
_CLEAR_GAIN = 1.15
_BATCHES_BEFORE_RETIMING = 200


@dataclass
class Pace:
    """Work per second at each size. Halves the size on real calls for as long as that is not clearly slower."""

    rates: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=2 * _SAMPLES)))
    batches: int = 0

    def size(self, total: int, largest: int) -> int:
        if len(self.rates[largest]) < _SAMPLES:
            return largest
        best = size = largest
        while size > 1:
            size = rung_within(total, -(-size // 2))
            if not self.rates[size]:
                return size
            gain = median(self.rates[size]) / median(self.rates[best])
            if gain < 1 / _CLEAR_GAIN:
                break
            if gain > _CLEAR_GAIN:
                if len(self.rates[size]) < _SAMPLES:
                    return size
                best = size
        return best

    def record(self, size: int, work: float, seconds: float) -> None:
        self.batches += 1
        if self.batches % _BATCHES_BEFORE_RETIMING == 0:
            self.rates.clear()
        # Quick calls are timer noise, and splitting them cannot save anything worth having.
        if work > 0 and seconds > 0 and (seconds >= _MEASURABLE_SECONDS or any(self.rates.values())):
            self.rates[size].append(work / seconds)
