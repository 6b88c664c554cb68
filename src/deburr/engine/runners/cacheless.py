"""The last resort, for a model whose state is not in a cache: every pass reads its sequences from the start."""

from collections.abc import Sequence

from torch import Tensor

from deburr.engine.runners import WHOLE, Traits
from deburr.engine.runners.calls import in_groups
from deburr.engine.runners.unslotted import UnslottedLanes, shape_of
from deburr.engine.step import Feed, Lane


class CachelessRunner(UnslottedLanes):
    name = "general"
    traits = Traits(caches=False, piece=WHOLE)

    def forward(self, feeds: Sequence[Feed], residuals: bool = False) -> Tensor:
        def run(group: list[Feed]) -> Tensor:
            whole = [Feed(Lane(feed.lane.prompt_length), feed.lane.tokens + feed.tokens, feed.keep) for feed in group]
            return self.call(whole, len(group), None, residuals, use_cache=False)[0]

        return in_groups(feeds, shape_of, run)
