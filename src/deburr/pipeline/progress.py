"""Keeps result.json, and whoever is watching, up to date."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from deburr.batching import Attempt
from deburr.observer import Observer
from deburr.results import BatchEvent, Result
from deburr.study.databases import Database
from deburr.study.output import earlier_result, write_result

log = logging.getLogger(__name__)
_EVENTS_KEPT = 400
_WRITING_SHARE = 0.02  # of the run's time, which keeps a long study's cost per trial flat
_ALWAYS_WRITTEN = 300  # trials


class Progress:
    """`outcome()` gives the result as it stands, but for the phase and the batches."""

    def __init__(self, output: Path, database: Database, outcome: Callable[[], Result], observer: Observer) -> None:
        self._output, self._database, self._outcome, self._observer = output, database, outcome, observer
        self._phase, self._next_write = "starting", 0.0
        self._sizes: dict[str, int] = {}
        earlier = earlier_result(output)
        self._batches = list(earlier.batches) if earlier else []

    def phase(self, name: str) -> Result:
        log.info("%s", name.capitalize())
        return self._enter(name)

    @contextmanager
    def interlude(self, name: str) -> Iterator[None]:
        before = self._phase
        self.phase(name)
        yield
        self._enter(before)

    def batch(self, attempt: Attempt) -> None:
        self._observer.batch(attempt)
        call = str(attempt.key)
        if not attempt.fitted or self._sizes.get(call) != attempt.size:
            self._batches.append(BatchEvent(time=time.time(), call=call, size=attempt.size, fitted=attempt.fitted))
            if len(self._batches) > _EVENTS_KEPT:  # thin out the routine ones, and keep the whole time span
                thinned = [event for index, event in enumerate(self._batches) if index % 2 or not event.fitted]
                self._batches = thinned[-_EVENTS_KEPT:]
        self._sizes[call] = attempt.size

    def trial_done(self, number: int) -> None:
        if number < _ALWAYS_WRITTEN or time.monotonic() >= self._next_write:
            started = time.monotonic()
            self.publish()
            self._next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def publish(self) -> Result:
        with self._database.lock("result"):
            result = self._outcome().model_copy(update={"phase": self._phase, "batches": list(self._batches)})
            # Before its study has begun a worker knows only its phase, which must not replace another's results.
            if result.baseline is None and (earlier := earlier_result(self._output)) and earlier.baseline:
                return result
            write_result(self._output, result)
        self._observer.result(result)
        return result

    def _enter(self, name: str) -> Result:
        self._phase = name
        self._observer.phase(name)
        return self.publish()
