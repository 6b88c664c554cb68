"""Beam search for one prompt, with the rules and defaults of `transformers` (length penalty 1, heuristic stop)."""

from dataclasses import dataclass

import numpy as np

from deburr.engine.jobs import Job, Outputs
from deburr.engine.runners import Runner
from deburr.engine.step import Feed


@dataclass(frozen=True)
class _Beam:
    score: np.float32  # as in `transformers`, so that near ties fall the same way
    tokens: list[int]
    parent: int = 0


class BeamSearch(Job):
    def __init__(self, prompt: list[int], limit: int, end_tokens: frozenset[int], width: int) -> None:
        super().__init__(prompt)
        self.reply_room, self.width, self._end_tokens = limit, width, end_tokens
        self._running = [_Beam(np.float32(0), [])]
        self._finished: list[_Beam] = []

    def feeds(self, spare: int) -> list[Feed]:
        return [Feed(lane, beam.tokens[-1:], 1) for lane, beam in zip(self.lanes, self._running)]

    def take(self, outputs: Outputs, rows: range, runner: Runner) -> None:
        # Enough candidates that `width` of them go on even if every beam proposes every end token.
        count = max(2, 1 + len(self._end_tokens)) * self.width
        candidates = [
            (beam.score + np.float32(score), parent, token)
            for parent, (beam, row) in enumerate(zip(self._running, rows))
            for score, token in outputs.candidates(count)[row]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        length = len(self._running[0].tokens) + 1
        running: list[_Beam] = []
        for rank, (score, parent, token) in enumerate(candidates[:count]):
            tokens = [*self._running[parent].tokens, token]
            if token in self._end_tokens or length == self.reply_room:
                self._finished += [_Beam(score / length, tokens)] if rank < self.width else []
            elif len(running) < self.width:
                running.append(_Beam(score, tokens, parent))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self.width]
        full = len(self._finished) == self.width
        if not running or (full and running[0].score / length <= self._finished[-1].score):
            best = self._finished[0].tokens
            self.result, self.done = ((best[:-1], "end") if best[-1] in self._end_tokens else (best, "length")), True
            return
        self._running = running
        self._fork(runner)

    def _fork(self, runner: Runner) -> None:
        """Each beam continues its parent's lane, or shares its cache if a sibling already does."""
        parents, self.lanes = self.lanes, []
        for beam in self._running:
            lane = parents[beam.parent]
            taken = lane in self.lanes
            self.lanes.append(runner.open(lane.prompt_length, 0, lane, len(lane.tokens)) if taken else lane)
        for lane in parents:
            if lane not in self.lanes:
                runner.close(lane)
