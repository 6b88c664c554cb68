"""Fits each branch's strengths, and refines its directions, in rounds.

The loss makes the model's own marked phrases unlikely, and holds its distributions on other prompts still.
Each round first collects the phrases that the edit so far has not stopped.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from deburr.config import set_name
from deburr.edit.live import Subject
from deburr.edit.space import Fit, Space
from deburr.engine import Engine
from deburr.errors import InputError, NonFiniteError
from deburr.fit.gradients import Gradients
from deburr.fit.losses import Term, still, unlikely
from deburr.fit.material import Held, collect_slips, hold_still
from deburr.fit.state import FitState
from deburr.habits.habit import Habit, Task
from deburr.measure.passages import Slip
from deburr.measure.slips import margin
from deburr.model.writers import Writer

STEPS_PER_ROUND = 15
GROUP = 6  # slips in a pass, beside as many passages that are held still
_GROUPS_PER_HABIT = 2  # in a step
_FIRST_SAMPLE, _LATER_SAMPLE, _LAST_RESORT = 128, 48, 2048
_OPENING = 48  # tokens generated to look for a habit that opens replies
_STRENGTH_RATE, _DIRECTION_RATE = 0.05, 0.15
_STRENGTH_LIMITS = 0.02, 3.0


class Fitter:
    def __init__(self, engine: Engine, writers: Sequence[Writer], space: Space, task: Task, seed: int) -> None:
        self._engine, self._writers, self._space, self._task, self._seed = engine, writers, space, task, seed
        self._gradients = Gradients(engine, writers, space)
        self.rounds = -(-space.settings.fit_steps // STEPS_PER_ROUND)

    def run_round(self, number: int, state: FitState | None) -> FitState:
        chance = random.Random(f"{self._seed}:fit:{number}")
        state = self._first_state(chance) if state is None else self._with_survivors(number, state, chance)
        return replace(state, fit=self._descend(number, state, chance))

    def finish(self, state: FitState, probes: Mapping[str, Sequence[Slip]]) -> Fit:
        """The fit, with its margin on each habit's probes."""
        if "_held" in vars(self):
            self._held.divergence.release()
        return replace(state.fit, margins={name: margin(self._fitted(state), slips) for name, slips in probes.items()})

    def _fitted(self, state: FitState) -> Subject:
        return Subject(self._engine, self._space.edit({}, state.fit), self._writers)

    def _first_state(self, chance: random.Random) -> FitState:
        space, targets = self._space, self._task.targets
        strengths = torch.full((len(space.branches), len(targets)), _STRENGTH_LIMITS[0])
        fit = Fit(strengths, torch.zeros(len(space.branches), len(targets) * space.rank, space.hidden))
        original = {habit.name: self._original_slips(habit, chance) for habit in targets}
        return FitState(fit, original, {habit.name: [] for habit in targets})

    def _original_slips(self, habit: Habit, chance: random.Random) -> list[Slip]:
        original, tokens = Subject(self._engine), self._task.conditions.max_new_tokens
        for sample, count in enumerate((_FIRST_SAMPLE, _LAST_RESORT)):
            if slips := collect_slips(original, self._task, habit, count, tokens, -sample, chance):
                return slips
        raise InputError(
            f"no reply to the fit prompts of {set_name(habit.name)} shows the behaviour, so there is nothing to fit. "
            "Give it fit prompts like its search prompts, and start again in another output."
        )

    def _with_survivors(self, number: int, state: FitState, chance: random.Random) -> FitState:
        surviving = {}
        for habit in self._task.targets:
            slips, tokens = state.original[habit.name], self._task.conditions.max_new_tokens
            if sum(slip.opens_reply for slip in slips) > 0.8 * len(slips):
                tokens = min(tokens, _OPENING)
            found = collect_slips(self._fitted(state), self._task, habit, _LATER_SAMPLE, tokens, number, chance)
            surviving[habit.name] = state.surviving[habit.name] + found
        return replace(state, surviving=surviving)

    @cached_property
    def _held(self) -> Held:
        return hold_still(self._engine, self._task, random.Random(f"{self._seed}:held"))

    def _descend(self, number: int, state: FitState, chance: random.Random) -> Fit:
        settings = self._space.settings
        fit = Fit(state.fit.strengths.clone().requires_grad_(), state.fit.offsets.clone().requires_grad_())
        # Adam moves every coordinate by about its rate, so this rate turns a direction equally at any width.
        rates = _STRENGTH_RATE, _DIRECTION_RATE * settings.refine_directions / fit.offsets.shape[2] ** 0.5
        optimiser = torch.optim.Adam([{"params": [fit.strengths]}, {"params": [fit.offsets]}], betas=(0.8, 0.95))
        first = number * STEPS_PER_ROUND
        for step in range(first, min(first + STEPS_PER_ROUND, settings.fit_steps)):
            habits = [habit.name for habit in self._task.targets for _ in range(_GROUPS_PER_HABIT)]
            gradients = [self._gradients.of(fit, self._group(state, name, chance)) for name in habits]
            fit.strengths.grad, fit.offsets.grad = (torch.stack(parts).mean(0) / GROUP for parts in zip(*gradients))
            # A fresh Adam takes full-size steps whatever the gradient, so each later round eases in.
            easing = min(1, (step - first + 1) / 4) if number else 1
            for group, rate in zip(optimiser.param_groups, rates):
                group["lr"] = rate * easing * min(1, 2 * (1 - step / settings.fit_steps))
            optimiser.step()
            fit.strengths.data.clamp_(*_STRENGTH_LIMITS)
            if not (fit.strengths.isfinite().all() and fit.offsets.isfinite().all()):
                raise NonFiniteError("The fit's gradients are not finite. Try dtype float32, in another output.")
        return Fit(fit.strengths.detach(), fit.offsets.detach())

    def _group(self, state: FitState, habit: str, chance: random.Random) -> list[Term]:
        original, surviving = state.original[habit], state.surviving[habit]
        slips = chance.sample(surviving, min(len(surviving) // 2, GROUP // 2))
        slips += chance.choices(original + surviving, k=GROUP - len(slips))
        divergence, sets = self._held.divergence, self._held.sets
        start = chance.randrange(len(sets))
        held = [chance.choice(sets[(start + row) % len(sets)]) for row in range(GROUP)]
        passages = [divergence.passages[index] for index in held]
        return [*map(unlikely, slips), *map(still, passages, divergence.reference(held))]
