"""The trials of one study, in Optuna's storage, shared by any number of workers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from deburr.results import Trial
from deburr.study import format1
from deburr.study.databases import Database

_STATES = {"complete": TrialState.COMPLETE, "abandoned": TrialState.PRUNED, "failed": TrialState.FAIL}
_RECORD = "deburr"


@dataclass(frozen=True)
class Record:
    """A finished trial, with what racing remembers of it."""

    trial: Trial
    seconds: float = 0.0
    rates: dict[str, float] = field(default_factory=dict)  # by habit; estimates if it was abandoned
    prompt_kls: list[float] = field(default_factory=list)
    replied: bool = False  # got as far as generating replies, the costly stage
    margins: dict[str, float] = field(default_factory=dict)  # by habit: how unlikely it makes the marked phrases
    failed_probes: dict[str, list[int]] = field(default_factory=dict)
    point: dict[str, Any] | None = None  # a `Point`


@dataclass(frozen=True)
class Claim:
    number: int
    params: dict[str, float]
    earlier: list[Record]
    trial_id: int


# From a trial's number, the finished trials and the running ones. None means that it depends on a running one.
Propose = Callable[[int, list[Record], list[dict[str, float]]], dict[str, float] | None]


class Trials:
    def __init__(self, database: Database, objectives: int) -> None:
        """Creates the study, if this is its first worker."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.database, self._name = database, database.study_name
        self._storage = database.patiently(database.open_storage)
        self._records: dict[int, Record] = {}

        def create() -> optuna.Study:
            with database.lock("create"):
                directions = [StudyDirection.MINIMIZE] * objectives
                return optuna.create_study(
                    storage=self._storage, study_name=self._name, directions=directions, load_if_exists=True
                )

        self._study = database.patiently(create)

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    def records(self) -> list[Record]:
        return self.database.patiently(self._read)[0]

    @contextmanager
    def claim(
        self, budget: int, propose: Propose, distributions: Mapping[str, BaseDistribution]
    ) -> Iterator[Claim | None]:
        """A dead worker's trial if there is one, or else a new trial if the budget allows."""
        with ExitStack() as held:

            def attempt() -> Claim | None:
                held.close()
                with self.database.lock("trials") as still_locked:
                    finished, running = self._read()
                    for trial in running:
                        if trial.number < budget and held.enter_context(self._trial_lock(trial.number)):
                            return Claim(trial.number, trial.params, finished, trial._trial_id)
                    number = len(finished) + len(running)
                    if number >= budget:
                        return None
                    params = propose(number, finished, [trial.params for trial in running])
                    if params is None:
                        return None
                    held.enter_context(self._trial_lock(number))
                    still_locked()
                    return Claim(number, params, finished, self._create(params, distributions))

            yield self.database.patiently(attempt)

    def finish(self, claim: Claim, record: Record) -> None:
        trial = record.trial

        def attempt() -> None:
            with self.database.lock("trials"):
                # After a database restart two workers can hold the same trial. The first to finish counts.
                if self._storage.get_trial(claim.trial_id).state == TrialState.RUNNING:
                    stored = vars(record) | {"trial": trial.model_dump(exclude={"params"}, exclude_defaults=True)}
                    self._storage.set_trial_user_attr(claim.trial_id, _RECORD, stored)
                    values = trial.objectives if trial.state == "complete" else None
                    self._storage.set_trial_state_values(claim.trial_id, _STATES[trial.state], values)

        self.database.patiently(attempt)

    def unfinished(self, budget: int) -> bool:
        return sum(record.trial.number < budget for record in self.records()) < budget

    def note(self, key: str, value: Any = None) -> Any:
        """A value that all workers see. Sets it, if one is given."""
        study = self._study
        if value is not None:
            self.database.patiently(lambda: study.set_user_attr(key, value))
        return self.database.patiently(lambda: study.user_attrs.get(key))

    def _trial_lock(self, number: int) -> Any:
        return self.database.try_lock(f"trial-{number}")

    def _read(self) -> tuple[list[Record], Sequence[FrozenTrial]]:
        trials = self._study.get_trials(deepcopy=False)
        for trial in trials:
            if trial.number not in self._records and trial.state.is_finished():
                # A trial that was stopped by hand, as in the dashboard, has no record of ours.
                stored = trial.user_attrs.get(_RECORD, {"trial": {"number": trial.number, "state": "failed"}})
                stored = stored if "rates" in stored else format1.migrated_record(stored)
                params = dict(sorted(trial.params.items()))
                self._records[trial.number] = Record(**stored | {"trial": Trial(params=params, **stored["trial"])})
        finished = [self._records[trial.number] for trial in trials if trial.number in self._records]
        return finished, [trial for trial in trials if trial.number not in self._records]

    def _create(self, params: dict[str, float], distributions: Mapping[str, BaseDistribution]) -> int:
        """One transaction, so a trial never exists without its parameters."""
        used = {name: distributions[name] for name in params}
        template = optuna.trial.create_trial(state=TrialState.RUNNING, params=params, distributions=used)
        template.datetime_start = datetime.now()
        return self._storage.create_new_trial(self._storage.get_study_id_from_name(self._name), template)
