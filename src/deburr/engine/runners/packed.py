"""Attention-only models: every feed is packed into one row."""

from collections.abc import Sequence

from torch import Tensor

from deburr.engine.runners import Traits
from deburr.engine.runners.calls import ModelCall
from deburr.engine.runners.slotted import CacheWithoutKeys, SlottedLanes
from deburr.engine.step import Feed, Unsupported


class PackedRunner(SlottedLanes):
    name = "tuned"
    traits = Traits(packs=True, shares_keys=True)

    def __init__(self, call: ModelCall) -> None:
        super().__init__(call)
        self._no_cache = CacheWithoutKeys(config=call.model.config)

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        with self.attending(feeds) as step, self.call.memo.around(step, feeds):
            output, _ = self.call(feeds, 1, self._no_cache, residuals)
        if not step.calls:
            raise Unsupported("its attention cannot be replaced")
        for feed in feeds:
            feed.lane.tokens += feed.tokens
        return output
