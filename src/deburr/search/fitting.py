"""Fits each branch's strength, and refines its directions, by gradient. The model's weights stay as they are.

The loss makes the model's own marked phrases unlikely, and holds its distributions on other prompts still.
Each round first collects the phrases that the edit so far has not stopped.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from deburr.config import Config
from deburr.edit import Subject, applied
from deburr.engine import Engine
from deburr.engine.logits import kl_divergence
from deburr.errors import NonFiniteError
from deburr.evaluation import Encoded
from deburr.model.writers import Writer
from deburr.prompts.sources import anchor_prompts
from deburr.scorers.behaviour import Behaviour
from deburr.scorers.divergence import Divergence, Passage, original_passages, unzipped
from deburr.scorers.spans import Span, marked_spans
from deburr.search.space import Fit, Space

STEPS_PER_ROUND = 15
_FIRST_SAMPLE, _LATER_SAMPLE, _NEUTRAL_SAMPLE = 128, 48, 128
_OPENING = 48  # tokens generated to look for a behaviour that opens replies
# Gradients are summed over groups of a fixed size, so that they are the same whatever memory is free.
_GROUP, _GROUPS_PER_STEP = 6, 2
_STRENGTH_RATE, _DIRECTION_RATE = 0.05, 0.15
_STRENGTH_LIMITS = 0.02, 3.0
_KL_WEIGHT = 20.0
_AIMED_MARGIN = 5.0  # the push on a phrase fades once its log-probability is under minus this


@dataclass(frozen=True)
class FitState:
    """Where the fit stands after a round. Nothing else carries over, so it can be resumed from here."""

    fit: Fit
    original_spans: list[Span]
    surviving_spans: list[Span]


class NothingToFit(Exception):
    """No reply to the fit prompts shows the behaviour."""


class Fitter:
    def __init__(
        self, engine: Engine, writers: Sequence[Writer], space: Space, prompts: Encoded, config: Config
    ) -> None:
        self._engine, self._writers, self._space, self._prompts, self._config = engine, writers, space, prompts, config
        self._behaviour = Behaviour(engine, config.target.markers)
        self.rounds = -(-config.search.fit_steps // STEPS_PER_ROUND)

    def run_round(self, number: int, state: FitState | None) -> FitState:
        chance = random.Random(f"{self._config.seed}:fit:{number}")
        if state is None:
            spans = self._collect(None, _FIRST_SAMPLE, chance)
            if not spans:
                raise NothingToFit("no reply to the fit prompts shows the behaviour")
            rows, (_, rank, hidden) = len(self._space.branches), self._space.directions.basis.shape
            state = FitState(Fit(torch.full((rows,), _STRENGTH_LIMITS[0]), torch.zeros(rows, rank, hidden)), spans, [])
        else:
            surviving = state.surviving_spans + self._collect(state, _LATER_SAMPLE, chance)
            state = FitState(state.fit, state.original_spans, surviving)
        return FitState(self._descend(number, state, chance), state.original_spans, state.surviving_spans)

    def release(self) -> None:
        if "_held" in vars(self):
            self._held[0].release()

    def _collect(self, state: FitState | None, count: int, chance: random.Random) -> list[Span]:
        """Marked phrases in replies to fit prompts, half of them reworded so that the edit meets other wording."""
        texts, tokens = self._prompts.texts["target.fit"], self._prompts.tokens["target.fit"]
        chosen = chance.sample(range(2 * len(texts)), min(count, 2 * len(texts)))
        prompts = [
            tokens[index // 2] if index % 2 else self._encode(_reworded(texts[index // 2], chance)) for index in chosen
        ]
        room = (self._engine.context_length or 1 << 30) - self._config.max_new_tokens
        prompts = [prompt for prompt in prompts if len(prompt) <= room]
        limit, edit = self._config.max_new_tokens, {}
        if state is not None:
            edit = self._space.projections({}, state.fit)
            if sum(span.opens_reply for span in state.original_spans) > 0.8 * len(state.original_spans):
                limit = min(limit, _OPENING)
        outcomes = self._behaviour.sample(Subject(self._engine, edit, self._writers), prompts, limit, key="fit replies")
        return marked_spans(self._behaviour, prompts, outcomes)

    def _encode(self, text: str) -> list[int]:
        source = self._config.target.prompts or self._config.target.fit
        own = source.system_prompt if source is not None else None
        return self._engine.chat.encode(
            text, self._config.system_prompt if own is None else own, self._prompts.reply_prefix
        )

    @cached_property
    def _held(self) -> tuple[Divergence, list[range]]:
        """The passages to hold still, and which of them belong to each set: neutral, general and kept."""
        engine, config, tokens = self._engine, self._config, self._prompts.tokens
        chance = random.Random(f"{config.seed}:held")
        room = (engine.context_length or 1 << 30) - config.max_new_tokens
        anchors = [
            engine.chat.encode(prompt.text, prompt.system_prompt, self._prompts.reply_prefix)
            for prompt in anchor_prompts(config.system_prompt)
        ]
        # Every second keep prompt stays unseen, so that the keep rate is not measured on fitted prompts alone.
        sets = [tokens["neutral.fit"], [anchor for anchor in anchors if len(anchor) <= room]]
        sets += [tokens[f"keep.{name}"][::2] for name in config.keeps]
        passages: list[Passage] = []
        ranges = []
        for number, prompts in enumerate(sets):
            sample = chance.sample(prompts, min(_NEUTRAL_SAMPLE, len(prompts)))
            found = original_passages(engine, sample, config.search.kl_tokens, config.max_new_tokens)
            if number == 1:  # a general prompt that happens to bring the behaviour out must not protect it
                found = [
                    passage
                    for passage, prompt in zip(found, sample)
                    if not self._behaviour.markers.found_in(engine.decode(passage.tokens[len(prompt) :]))
                ]
            ranges += [range(len(passages), len(passages) + len(found))] if found else []
            passages += found
        return Divergence(engine, passages), ranges

    def _descend(self, number: int, state: FitState, chance: random.Random) -> Fit:
        settings = self._config.search
        fit = Fit(state.fit.strengths.clone().requires_grad_(), state.fit.offsets.clone().requires_grad_())
        # Adam moves every coordinate by about its rate, so this rate turns a direction equally at any width.
        rates = _STRENGTH_RATE, _DIRECTION_RATE * settings.refine_directions / fit.offsets.shape[2] ** 0.5
        optimiser = torch.optim.Adam([{"params": [fit.strengths]}, {"params": [fit.offsets]}], betas=(0.8, 0.95))
        first = number * STEPS_PER_ROUND
        for step in range(first, min(first + STEPS_PER_ROUND, settings.fit_steps)):
            groups = [self._draw(state, chance) for _ in range(_GROUPS_PER_STEP)]
            gradients = self._engine.planner.map(
                lambda batch: list(map(partial(self._gradients, fit), batch)),
                groups,
                key="gradients",
                weight=lambda _: 1,
                item_bytes=self._bytes_for if self._engine.predicts_memory else None,
            )
            fit.strengths.grad, fit.offsets.grad = (torch.stack(parts).mean(0) for parts in zip(*gradients))
            # A fresh Adam takes full-size steps whatever the gradient, so each later round eases in.
            easing = min(1, (step - first + 1) / 4) if number else 1
            for group, rate in zip(optimiser.param_groups, rates):
                group["lr"] = rate * easing * min(1, 2 * (1 - step / settings.fit_steps))
            optimiser.step()
            fit.strengths.data.clamp_(*_STRENGTH_LIMITS)
        if not (fit.strengths.isfinite().all() and fit.offsets.isfinite().all()):
            raise NonFiniteError("the gradients are not finite")
        return Fit(fit.strengths.detach(), fit.offsets.detach())

    def _draw(self, state: FitState, chance: random.Random) -> tuple[list[Span], list[int]]:
        surviving = chance.sample(state.surviving_spans, min(len(state.surviving_spans) // 2, _GROUP // 2))
        spans = surviving + chance.choices(state.original_spans + state.surviving_spans, k=_GROUP - len(surviving))
        sets = self._held[1]
        start = chance.randrange(len(sets))
        return spans, [chance.choice(sets[(start + row) % len(sets)]) for row in range(_GROUP)]

    def _passages(self, group: tuple[list[Span], list[int]]) -> list[Passage]:
        spans, held = group
        return [Passage(span.tokens[:-1], span.length) for span in spans] + [self._held[0].passages[i] for i in held]

    def _bytes_for(self, group: tuple[list[Span], list[int]]) -> int:
        sequences, scored = unzipped(self._passages(group))
        layers = len(self._space.directions.basis) - self._space.first_layer
        return self._engine.gradient_bytes(list(map(len, sequences)), scored, layers)

    def _gradients(self, fit: Fit, group: tuple[list[Span], list[int]]) -> tuple[Tensor, ...]:
        spans, held = group
        references = self._held[0].reference(held)
        with torch.enable_grad(), applied(self._space.projections({}, fit), self._writers):
            logits = self._engine.differentiable_logits(*unzipped(self._passages(group)))
            habit = torch.stack([_habit_loss(span, rows) for span, rows in zip(spans, logits)]).sum()
            drifts = [kl_divergence(reference, rows) for reference, rows in zip(references, logits[len(spans) :])]
            drift = sum((row[0] + row.mean()) / 2 for row in drifts)
            return torch.autograd.grad((habit + _KL_WEIGHT * drift) / _GROUP, (fit.strengths, fit.offsets))


def _habit_loss(span: Span, logits: Tensor) -> Tensor:
    logprobs = span.logprobs(logits)
    loss = softplus(logprobs.sum() + _AIMED_MARGIN)
    # A reply that still opens the same way tends to find a synonym, or to loop for want of anything to say.
    return loss - torch.log1p(-0.999 * logprobs[0].exp()) if span.opens_reply else loss


def _reworded(text: str, chance: random.Random) -> str:
    """The prompt without its first words, or without some at random, and with other closing punctuation."""
    words = text.split(" ")
    if chance.random() < 0.5:
        words = words[chance.randint(1, max(1, len(words) // 3)) :] or words
    else:
        words = [word for word in words if chance.random() > 0.25] or words
    text = " ".join(words)
    return text[:1].upper() + text[1:].rstrip("?.!") + chance.choice((".", "", "?"))
