"""Fits each branch's strengths, and refines its directions, in rounds.

The loss has each habit's lesson, and holds the model's distributions on other prompts still.
Each round first collects the phrases that the edit so far has not stopped.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from deburr.edit.live import Subject
from deburr.edit.space import Fit, Space, Taught
from deburr.engine import Engine
from deburr.errors import NonFiniteError
from deburr.fit.gradients import Gradients
from deburr.fit.judged import JudgedTutor
from deburr.fit.lessons import GROUP, Tutor, WordingTutor
from deburr.fit.long_lists import ListTutor
from deburr.fit.losses import Aims, Term, still
from deburr.fit.material import Held, held_passages
from deburr.fit.state import FitState
from deburr.habits.habit import Habit, Task
from deburr.habits.markers import Markers
from deburr.measure.passages import Original
from deburr.measure.slips import margin
from deburr.measure.variation import Variation
from deburr.model.writers import Writer

_BEHAVIOUR_ROUND, _WORDING_ROUND = 15, 30  # steps
REFIT_SHARE, _REFIT_PACE = 0.25, 0.6  # of the fit's steps, and of their size
_GROUPS_PER_HABIT = 2  # in a step
_ASKED, _ASKED_FOR_EACH = 4, 30  # passages in a group where the habit is asked for; fewer if few are known
_ASKED_STILLNESS = 30.0  # at least: a bolder fit may disturb more, but not ignore requests
_STRENGTH_RATE, _DIRECTION_RATE = 0.05, 0.15
_TAUGHT_PROBES = 24
_STRENGTH_LIMITS = 0.02, 3.0


class Fitter:
    def __init__(self, engine: Engine, writers: Sequence[Writer], space: Space, task: Task, original: Original) -> None:
        self._engine, self._writers, self._space, self._original = engine, writers, space, original
        self._seed, self._steps = task.conditions.decoding.seed, space.settings.fit_steps or 0
        self._variation, self._gradients = Variation(engine, task, "fit"), Gradients(engine, writers, space)
        self._tutors = {habit.name: _tutor_for(self._variation, habit) for habit in task.targets}
        self._round = _WORDING_ROUND if any(habit.keeps_meaning for habit in task.targets) else _BEHAVIOUR_ROUND
        self.rounds = -(-self._steps // self._round)

    def run_round(self, number: int, state: FitState | None) -> FitState:
        paces = _falling(self._steps)[number * self._round :][: self._round]
        if state is not None:
            return self._go_on(state, number, paces, Aims())
        chance = random.Random(f"{self._seed}:fit:{number}")
        state = FitState(self._unfitted(), {name: tutor.first(chance) for name, tutor in self._tutors.items()})
        return self._descend(state, paces, Aims(), chance)

    def refit(self, state: FitState, aims: Aims, trial: int) -> FitState:
        """One more short round, with other aims."""
        paces = [_REFIT_PACE * pace for pace in _falling(math.ceil(REFIT_SHARE * self._steps))]
        return self._go_on(state, self.rounds + trial, paces, aims)

    def finish(self, state: FitState) -> Fit:
        """The fit, with what it taught, which every trial is checked against."""
        fitted, taught = self._fitted(state), {}
        for name, lesson in state.lessons.items():
            if phrases := [slip.better for slip in lesson.slips if slip.better][:_TAUGHT_PROBES]:
                surprises = (margin(subject, phrases) for subject in (Subject(self._engine), fitted))
                taught[name] = Taught([(phrase.tokens, phrase.length) for phrase in phrases], *surprises)
        return replace(state.fit, taught=taught)

    def release(self) -> None:
        if "_held" in vars(self):
            self._held.divergence.release()

    def _go_on(self, state: FitState, number: int, paces: Sequence[float], aims: Aims) -> FitState:
        chance, edited = random.Random(f"{self._seed}:fit:{number}"), self._fitted(state)
        lessons = {
            name: tutor.with_survivors(state.lessons[name], edited, number, chance)
            for name, tutor in self._tutors.items()
        }
        # A fresh Adam takes full-size steps whatever the gradient, so it eases in.
        eased = [pace * min(1, step / 4) for step, pace in enumerate(paces, 1)]
        return self._descend(replace(state, lessons=lessons), eased, aims, chance)

    def _fitted(self, state: FitState) -> Subject:
        return Subject(self._engine, self._space.edit({}, state.fit), self._writers)

    def _unfitted(self) -> Fit:
        space, rows, habits = self._space, len(self._space.branches), len(self._tutors)
        return Fit(
            torch.full((rows, habits), _STRENGTH_LIMITS[0]), torch.zeros(rows, habits * space.rank, space.hidden)
        )

    @cached_property
    def _held(self) -> Held:
        held = held_passages(self._variation, self._original.asking)
        if not self._engine.invariant:  # there a few large passes are cheaper, and round the same after a restart
            held.divergence.keep_all()
        return held

    def _descend(self, state: FitState, paces: Sequence[float], aims: Aims, chance: random.Random) -> FitState:
        settings = self._space.settings
        fit = Fit(state.fit.strengths.clone().requires_grad_(), state.fit.offsets.clone().requires_grad_())
        # Adam moves every coordinate by about its rate, so this rate turns a direction equally at any width.
        rates = _STRENGTH_RATE, _DIRECTION_RATE * settings.refine_directions / fit.offsets.shape[2] ** 0.5
        optimiser = torch.optim.Adam([{"params": [fit.strengths]}, {"params": [fit.offsets]}], betas=(0.8, 0.95))
        for pace in paces:
            habits = [name for name in self._tutors for _ in range(_GROUPS_PER_HABIT)]
            gradients = self._gradients.of_all(fit, [self._group(state, name, aims, chance) for name in habits])
            fit.strengths.grad, fit.offsets.grad = (total / len(habits) / GROUP for total in gradients)
            for group, rate in zip(optimiser.param_groups, rates):
                group["lr"] = rate * pace
            optimiser.step()
            fit.strengths.data.clamp_(*_STRENGTH_LIMITS)
            if not (fit.strengths.isfinite().all() and fit.offsets.isfinite().all()):
                raise NonFiniteError("The fit's gradients are not finite. Try dtype float32, in another output.")
        return replace(state, fit=Fit(fit.strengths.detach(), fit.offsets.detach()))

    def _group(self, state: FitState, habit: str, aims: Aims, chance: random.Random) -> list[Term]:
        terms = self._tutors[habit].terms(state.lessons[habit], aims, chance)
        divergence, sets = self._held.divergence, self._held.sets
        start = chance.randrange(len(sets))
        held = [chance.choice(sets[(start + row) % len(sets)]) for row in range(GROUP)]
        asked = self._held.asked.get(habit, ())
        held += chance.sample(asked, min(len(asked) // _ASKED_FOR_EACH, _ASKED))
        weights = [max(aims.stillness, _ASKED_STILLNESS * (index in asked)) for index in held]
        reference = divergence.reference(held, unchanged_layers=self._gradients.unchanged_layers)
        return [*terms, *map(still, (divergence.passages[index] for index in held), reference, weights, strict=True)]


def _tutor_for(variation: Variation, habit: Habit) -> Tutor:
    if habit.pairs or not isinstance(habit.detector, Markers):
        return JudgedTutor(variation, habit)
    if habit.detector.is_long_list:
        return ListTutor(variation, habit)
    return (WordingTutor if habit.keeps_meaning else Tutor)(variation, habit)


def _falling(steps: int) -> list[float]:
    """The size of each step: full for half of them, and then down to nothing."""
    return [min(1, 2 * (1 - step / steps)) for step in range(steps)]
