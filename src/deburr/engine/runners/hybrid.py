"""Recurrent layers keep their own state, and attention uses the slot cache, so all lengths decode together."""

from collections.abc import Sequence

from torch import Tensor

from deburr.engine import states
from deburr.engine.runners import FIXED_PIECE, Traits
from deburr.engine.runners.calls import in_groups
from deburr.engine.runners.slotted import CacheWithoutKeys, SlottedLanes
from deburr.engine.step import Feed


class HybridRunner(SlottedLanes):
    name = "hybrid"
    traits = Traits(shares_keys=True, piece=FIXED_PIECE)

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        def run(group: list[Feed]) -> Tensor:
            cache = states.gathered(group) if group[0].lane.state else CacheWithoutKeys(config=self.call.model.config)
            with self.attending(group):
                output, cache = self.call(group, len(group), cache, residuals)
            states.hand_out(cache, group)
            return output

        return in_groups(feeds, lambda feed: (bool(feed.lane.tokens), len(feed.tokens)), run)
