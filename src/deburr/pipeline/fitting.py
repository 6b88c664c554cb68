"""A study's fits: the first, and those that trials make by going on from it. Each is stored as it is made."""

from dataclasses import dataclass
from functools import cached_property, partial

from deburr.edit.projection import Edit
from deburr.edit.space import Fit, Params, Space
from deburr.fit.fitter import Fitter
from deburr.fit.state import FitState
from deburr.habits.habit import Task
from deburr.measure.passages import Original
from deburr.pipeline.model import Model
from deburr.study.sampling import PARENT, aims_of, fit_of
from deburr.study.stages import Stages, fit_round, refit_of


@dataclass(frozen=True)
class Fits:
    model: Model
    task: Task
    unfitted: Space
    original: Original
    stages: Stages

    def first(self) -> Fit | None:
        return None if self.unfitted.settings.method == "curve" else self._fitter.finish(self._first_state())

    def edit(self, space: Space, params: Params) -> Edit:
        trial = fit_of(params)
        if PARENT in params:
            refit = lambda: self._fitter.refit(self._state(int(params[PARENT])), aims_of(params), trial)  # noqa: E731
            self.stages.once(refit_of(trial), refit)
        edit = space.edit(params, self._state(trial).fit if trial else None)
        return edit.preserving_norms(self.model.matrices) if space.settings.preserve_norms else edit

    def release(self) -> None:
        """Lets go of the model, and of what was kept for more steps."""
        if "_fitter" in vars(self):
            vars(self).pop("_fitter").release()

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self.model.engine, self.model.writers, self.unfitted, self.task, self.original)

    def _state(self, trial: int) -> FitState:
        return self.stages.require(refit_of(trial)) if trial else self._first_state()

    def _first_state(self) -> FitState:
        fitter, state = self._fitter, None
        for number in range(fitter.rounds):
            state = self.stages.once(fit_round(number, fitter.rounds), partial(fitter.run_round, number, state))
        assert state is not None
        return state
