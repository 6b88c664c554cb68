"""The gradient of a group of terms, within the memory there is."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from deburr.batching import is_out_of_memory
from deburr.batching.oom import release_memory
from deburr.batching.planner import Finish
from deburr.edit.live import applied
from deburr.edit.space import Fit, Space
from deburr.engine import Engine
from deburr.errors import DeburrError
from deburr.fit.losses import Term
from deburr.measure.passages import unzipped
from deburr.model.writers import Writer

log = logging.getLogger(__name__)


class Gradients:
    def __init__(self, engine: Engine, writers: Sequence[Writer], space: Space) -> None:
        self._engine, self._writers, self._space = engine, writers, space
        self._has_split = self._was_short = False
        # A step's passages are drawn at random, so their work can be reused only if it does not depend on the batch.
        self.unchanged_layers = space.first_layer if engine.invariant else 0

    def of_all(self, fit: Fit, groups: Sequence[Sequence[Term]]) -> list[Tensor]:
        """A GPU takes as long for one group as for several. If they do not fit, it goes back to one at a time."""
        if self._engine.device.type != "cpu" and not self._was_short:
            groups = [[term for group in groups for term in group]]
        return [sum(parts[1:], parts[0]) for parts in zip(*(self.of(fit, group) for group in groups))]

    def of(self, fit: Fit, terms: Sequence[Term]) -> list[Tensor]:
        """Of the terms' sum, for the fit's strengths and offsets.

        The terms share one pass if they can. Smaller passes add up to the same gradient, but round differently,
        so a group is split only after the caches are gone and a second try, which recomputes, has failed too.
        """
        size, retried = len(terms), False

        def parts() -> list[Sequence[Term]]:
            return [terms[start : start + size] for start in range(0, len(terms), size)]

        def work(_: list[int], __: int, finish: Finish) -> None:
            found = []
            for part in parts():
                found.append(self._in_one_pass(fit, part, recompute=retried))
                if size < len(terms):  # or the allocator keeps what each pass has freed
                    release_memory()
            finish(0, [sum(each) for each in zip(*found)])

        def shrink() -> bool:
            nonlocal size, retried
            before, size, first, retried = size, -(-size // 2) if retried else size, not retried, True
            return first or size < before

        def estimate(_: int) -> tuple[int, int]:
            return 0, max(self.bytes_for(part) for part in parts())

        longest = max(len(term.passage.tokens) for term in terms)
        (gradient,) = self._engine.planner.run(
            work,
            [1],
            "gradients",
            estimate=estimate if self._engine.predicts_memory else None,
            shrink=shrink,
            describe=lambda _: f"a sequence of {longest} tokens",
        )
        self._was_short |= retried
        if size < len(terms) and not self._has_split:
            self._has_split = True
            log.info("Memory is short, so the fit splits its steps into passes of %d sequences", size)
        return gradient

    def bytes_for(self, terms: Sequence[Term]) -> int:
        sequences, scored = unzipped([term.passage for term in terms])
        return self._engine.gradient_bytes(
            list(map(len, sequences)), scored, self._space.layers - self._space.first_layer
        )

    def _in_one_pass(self, fit: Fit, terms: Sequence[Term], recompute: bool) -> tuple[Tensor, ...]:
        try:
            with torch.enable_grad(), applied(self._space.edit({}, fit.to(self._engine.device)), self._writers):
                sequences, scored = unzipped([term.passage for term in terms])
                logits = self._engine.differentiable_logits(sequences, scored, recompute, self.unchanged_layers)
                total = torch.stack([term.loss(rows) for term, rows in zip(terms, logits)]).sum()
                return torch.autograd.grad(total, (fit.strengths, fit.offsets))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = str(error).partition("\n")[0]
            raise DeburrError(
                f"the fit failed: {type(error).__name__}: {reason}\nIf this model gives no gradients, start a study "
                'with search.method = "curve" in another output. It needs none, and disturbs the model more.'
            ) from error
