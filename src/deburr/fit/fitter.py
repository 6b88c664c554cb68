"""Fits each branch's strengths, and refines its directions, in rounds.

The loss has each habit's lesson, and holds the model's distributions on other prompts still.
Each round first collects the phrases that the edit so far has not stopped.
"""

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
from deburr.fit.lessons import GROUP, Tutor
from deburr.fit.losses import Term, still
from deburr.fit.material import Held, Material
from deburr.fit.state import FitState
from deburr.habits.habit import Task
from deburr.measure.passages import Original
from deburr.measure.slips import margin
from deburr.model.writers import Writer

_BEHAVIOUR_ROUND, _WORDING_ROUND = 15, 30  # steps
_GROUPS_PER_HABIT = 2  # in a step
_ASKED, _ASKED_FOR_EACH = 4, 30  # passages in a group where the habit is asked for; fewer if few are known
_STRENGTH_RATE, _DIRECTION_RATE = 0.05, 0.15
_TAUGHT_PROBES = 24
_STRENGTH_LIMITS = 0.02, 3.0


class Fitter:
    def __init__(self, engine: Engine, writers: Sequence[Writer], space: Space, task: Task, original: Original) -> None:
        self._engine, self._writers, self._space, self._original = engine, writers, space, original
        self._seed, self._steps = task.conditions.decoding.seed, space.settings.fit_steps or 0
        self._material, self._gradients = Material(engine, task, self._seed), Gradients(engine, writers, space)
        self._tutors = {habit.name: Tutor(self._material, habit) for habit in task.targets}
        self._round = _WORDING_ROUND if any(habit.keeps_meaning for habit in task.targets) else _BEHAVIOUR_ROUND
        self.rounds = -(-self._steps // self._round)

    def run_round(self, number: int, state: FitState | None) -> FitState:
        chance, tutors = random.Random(f"{self._seed}:fit:{number}"), self._tutors.items()
        if state is None:
            state = FitState(self._unfitted(), {name: tutor.first(chance) for name, tutor in tutors})
        else:
            edited, known = self._fitted(state), state.lessons
            lessons = {name: tutor.with_survivors(known[name], edited, number, chance) for name, tutor in tutors}
            state = replace(state, lessons=lessons)
        return replace(state, fit=self._descend(number, state, chance))

    def finish(self, state: FitState) -> Fit:
        """The fit, with what it achieved, which racing asks of every trial."""
        if "_held" in vars(self):
            self._held.divergence.release()
        fitted, taught = self._fitted(state), {}
        for name, lesson in state.lessons.items():
            if phrases := [slip.better for slip in lesson.slips if slip.better][:_TAUGHT_PROBES]:
                surprises = (margin(subject, phrases) for subject in (Subject(self._engine), fitted))
                taught[name] = Taught([(phrase.tokens, phrase.length) for phrase in phrases], *surprises)
        margins = {name: margin(fitted, slips) for name, slips in self._original.slips.items()}
        return replace(state.fit, margins=margins, taught=taught)

    def _fitted(self, state: FitState) -> Subject:
        return Subject(self._engine, self._space.edit({}, state.fit), self._writers)

    def _unfitted(self) -> Fit:
        space, rows, habits = self._space, len(self._space.branches), len(self._tutors)
        return Fit(
            torch.full((rows, habits), _STRENGTH_LIMITS[0]), torch.zeros(rows, habits * space.rank, space.hidden)
        )

    @cached_property
    def _held(self) -> Held:
        return self._material.held(self._original.asking)

    def _descend(self, number: int, state: FitState, chance: random.Random) -> Fit:
        settings = self._space.settings
        fit = Fit(state.fit.strengths.clone().requires_grad_(), state.fit.offsets.clone().requires_grad_())
        # Adam moves every coordinate by about its rate, so this rate turns a direction equally at any width.
        rates = _STRENGTH_RATE, _DIRECTION_RATE * settings.refine_directions / fit.offsets.shape[2] ** 0.5
        optimiser = torch.optim.Adam([{"params": [fit.strengths]}, {"params": [fit.offsets]}], betas=(0.8, 0.95))
        first = number * self._round
        for step in range(first, min(first + self._round, self._steps)):
            habits = [name for name in self._tutors for _ in range(_GROUPS_PER_HABIT)]
            gradients = [self._gradients.of(fit, self._group(state, name, chance)) for name in habits]
            fit.strengths.grad, fit.offsets.grad = (torch.stack(parts).mean(0) / GROUP for parts in zip(*gradients))
            # A fresh Adam takes full-size steps whatever the gradient, so each later round eases in.
            easing = min(1, (step - first + 1) / 4) if number else 1
            for group, rate in zip(optimiser.param_groups, rates):
                group["lr"] = rate * easing * min(1, 2 * (1 - step / self._steps))
            optimiser.step()
            fit.strengths.data.clamp_(*_STRENGTH_LIMITS)
            if not (fit.strengths.isfinite().all() and fit.offsets.isfinite().all()):
                raise NonFiniteError("The fit's gradients are not finite. Try dtype float32, in another output.")
        return Fit(fit.strengths.detach(), fit.offsets.detach())

    def _group(self, state: FitState, habit: str, chance: random.Random) -> list[Term]:
        terms = self._tutors[habit].terms(state.lessons[habit], chance)
        divergence, sets = self._held.divergence, self._held.sets
        start = chance.randrange(len(sets))
        held = [chance.choice(sets[(start + row) % len(sets)]) for row in range(GROUP)]
        asked = self._held.asked.get(habit, ())
        held += chance.sample(asked, min(len(asked) // _ASKED_FOR_EACH, _ASKED))
        passages = [divergence.passages[index] for index in held]
        return [*terms, *map(still, passages, divergence.reference(held))]
