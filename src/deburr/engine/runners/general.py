"""Any model, through its own cache and attention."""

from collections.abc import Sequence

from torch import Tensor

from deburr.engine import states
from deburr.engine.runners import FIXED_PIECE, Traits
from deburr.engine.runners.calls import in_groups
from deburr.engine.runners.unslotted import UnslottedLanes, shape_of
from deburr.engine.step import Feed


class GeneralRunner(UnslottedLanes):
    name = "general"
    traits = Traits(piece=FIXED_PIECE)

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        def run(group: list[Feed]) -> Tensor:
            cache = states.gathered(group) if group[0].lane.state else None
            output, cache = self.call(group, len(group), cache, residuals)
            states.hand_out(cache, group)
            return output

        return in_groups(feeds, shape_of, run)
