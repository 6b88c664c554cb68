"""Keeps result.json, and whoever is watching, up to date."""

import logging
import time
from contextlib import suppress
from typing import Any

from deburr.batching import Attempt
from deburr.config import Config
from deburr.errors import InputError
from deburr.observer import Observer
from deburr.pipeline.stored import BASELINE, FIT, StoredStudy
from deburr.results import RESULT_FILE, BatchEvent, DamagedResult, Result, Selected, Verification, pareto_front, select
from deburr.study.store import Store

log = logging.getLogger(__name__)
_EVENTS_KEPT = 400
_WRITING_SHARE = 0.02  # of the run's time, which keeps a long study's cost per trial flat
_ALWAYS_WRITTEN = 300  # trials


class Progress:
    def __init__(self, config: Config, store: Store, study: StoredStudy, observer: Observer) -> None:
        self._config, self._store, self._study, self._observer = config, store, study, observer
        self._phase, self._next_write = "starting", 0.0
        self._sizes: dict[str, int] = {}
        self.started = False
        self.earlier = self._on_disk()
        self._batches = list(self.earlier.batches) if self.earlier else []

    def start(self) -> None:
        """From here on the output folder holds this study, and result.json may be written."""
        known = len(self.earlier.trials) if self.earlier else 0
        if len(self._store.records()) < known:
            raise InputError(
                f"{self._config.output / RESULT_FILE} lists {known} trials that the study's storage does not have. "
                "Restore its database or study.storage, or use another output."
            )
        self.started = True

    def phase(self, name: str) -> None:
        self._phase = name
        log.info("%s", name.capitalize())
        self._observer.phase(name)
        if self.started:
            self.publish()
            return
        with self._store.database.lock("result"):  # there is no study yet, but `status` should show the phase
            if (written := self._on_disk()) is None or written.baseline is None:
                self._outline().write(self._config.output)

    def batch(self, attempt: Attempt) -> None:
        self._observer.batch(attempt)
        call = str(attempt.key)
        if not attempt.fitted or self._sizes.get(call) != attempt.size:
            self._batches.append(BatchEvent(time=time.time(), call=call, size=attempt.size, fitted=attempt.fitted))
            if len(self._batches) > _EVENTS_KEPT:  # thin out the routine ones, and keep the whole time span
                self._batches = [event for i, event in enumerate(self._batches) if i % 2 or not event.fitted][
                    -_EVENTS_KEPT:
                ]
        self._sizes[call] = attempt.size

    def trial_done(self, number: int) -> None:
        if number < _ALWAYS_WRITTEN or time.monotonic() >= self._next_write:
            started = time.monotonic()
            self.publish()
            self._next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def publish(self) -> Result:
        with self._store.database.lock("result"):
            result = self._assemble()
            result.write(self._config.output)
        self._observer.result(result)
        return result

    def _on_disk(self) -> Result | None:
        with suppress(DamagedResult):
            return Result.read(self._config.output) if (self._config.output / RESULT_FILE).exists() else None
        return None

    def _outline(self, **known: Any) -> Result:
        study = self._config.study
        return Result(
            model=self._config.model, phase=self._phase, planned_trials=study.trials, goal_rate=study.goal_rate, **known
        )

    def _assemble(self) -> Result:
        config, study, records = self._config, self._study, self._store.records()
        trials = [record.trial for record in records if record.trial.state != "failed"]
        best, goal = select(trials, config.study.goal_rate), config.study.goal_rate
        selected = None
        if best is not None:
            verified = self._store.note(f"verified-{best.number}-{config.export.format}")
            selected = Selected(
                **dict(best),
                goal_met=best.objectives[0] <= goal,
                holdout=study.holdout(best.number),
                verification=verified and Verification(**verified),
            )
        prepared = bool(records) or study.artifacts.get(FIT) is not None
        baseline = study.baseline if prepared or study.artifacts.get(BASELINE) else None
        notes = [study.why_unfitted] if prepared and study.why_unfitted else []
        notes += [
            f"The original itself keeps {name} on only {rate:.0%} of its prompts, under its min_rate."
            for name, rate in (baseline.keep if baseline else {}).items()
            if rate < config.keeps[name].min_rate
        ]
        return self._outline(
            baseline=baseline,
            trials=trials,
            failed=[record.trial for record in records if record.trial.state == "failed"],
            front=pareto_front(trials),
            selected=selected,
            notes=notes,
            trial_seconds={record.trial.number: record.seconds for record in records},
            batches=self._batches,
        )
