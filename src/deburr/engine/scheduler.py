"""Decides what goes into each pass: decode steps, pieces of prompts, and new jobs as others retire."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deburr.decoding import Decoding
from deburr.engine.jobs import Drawing, Job, Outputs, allowed
from deburr.engine.logits import best_tokens
from deburr.engine.rows import RowCache, Rows
from deburr.engine.runners import Runner
from deburr.engine.runners.static import StaticRunner
from deburr.engine.sampler import checked_tokens, drawn_tokens, on_device
from deburr.engine.step import Feed, Lane
from deburr.sequences import parting_of

# Up to about this many tokens, a pass costs little more than reading the weights, so guesses ride along.
_GUESS_BUDGET = 48
_STEPS_AT_A_TIME = 8  # of the static runner, between two looks at the replies
Planned = tuple[Job, list[Feed]]


def tokens_held(job: Job, runner: Runner) -> int:
    """The most tokens a job can have in the cache."""
    if runner.traits.static and job.reply_room:
        return _rows_held(job) * RowCache.shape_for(Rows(1, len(job.prompt) + job.reply_room)).length
    shares_prompt = runner.traits.shares_keys and not runner.call.rotary.rereads
    return (1 if shares_prompt else job.width) * len(job.prompt) + job.width * job.reply_room


def _rows_held(job: Job) -> int:
    return 2 * job.width - 1  # beams fork before the losers are closed


def shared_length(runner: Runner, earlier: Lane | None, prompt: list[int], keep: int) -> int:
    """How many of the prompt's first tokens can use the keys of a lane that reads `earlier.tokens`."""
    regime = runner.call.rotary.regime
    if earlier is None or not runner.traits.packs or regime(earlier.prompt_length) != regime(len(prompt)):
        return 0
    return min(parting_of(earlier.tokens, prompt), len(prompt) - keep)


@dataclass(frozen=True)
class Limits:
    jobs: int  # in flight
    chunk: int  # prompt tokens a pass
    kept: int  # outputs a pass


class Scheduler:
    def __init__(self, runner: Runner, limits: Limits, decoding: Decoding, residuals: bool) -> None:
        self._runner, self._limits, self._how, self._residuals = runner, limits, decoding, residuals
        self._finished_tokens = self._variant = 0
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()
        self._decoding: list[Job] = []
        self._latest: Lane | None = None  # keeps the last admitted prompt's keys for the next prompt to share

    def run(self, jobs: Sequence[Job], finish: Callable[[Job], None]) -> int:
        """Returns the finished sequences' total length, a measure of work that batching does not change."""
        runner, packs = self._runner, self._runner.traits.packs
        # In sorted order, a prompt's longest common prefix with any earlier one is with its neighbour.
        self._waiting.extend(sorted(jobs, key=lambda job: [job.variant, *job.prompt] if packs else [len(job.prompt)]))
        passes = sum(len(job.prompt) for job in jobs) // self._limits.chunk + max(job.reply_room for job in jobs)
        with runner.session(self._capacity(jobs), rows=self._rows(jobs)), runner.call.packed(passes):
            while self._waiting or self._reading or self._decoding:
                self._admit()
                if (
                    isinstance(runner, StaticRunner)
                    and not self._reading
                    and (drawing := [job for job in self._decoding if isinstance(job, Drawing)])
                ):
                    self._run_on(runner, drawing, finish)
                    continue
                planned = list(self._decode_steps()) if packs or not self._reading else []
                planned += self._prompt_pieces()
                rows = runner.forward([feed for _, feeds in planned for feed in feeds], self._residuals)
                self._distribute(planned, Outputs(rows, partial(self._pick, planned), runner.call.suppressed), finish)
        return self._finished_tokens

    def _capacity(self, jobs: Sequence[Job]) -> int:
        """The heaviest jobs in flight, and any prompt beside them in `_latest` while others wait."""
        held = sorted((tokens_held(job, self._runner) for job in jobs), reverse=True)
        waiting = len(jobs) > self._limits.jobs
        return sum(held[: self._limits.jobs]) + (max(len(job.prompt) for job in jobs) if waiting else 0)

    def _rows(self, jobs: Sequence[Job]) -> Rows | None:
        """With one for `_latest`."""
        count = min(len(jobs), self._limits.jobs) * _rows_held(jobs[0]) + 1
        return Rows(count, max(len(job.prompt) + job.reply_room for job in jobs)) if jobs[0].reply_room else None

    def _run_on(self, runner: StaticRunner, jobs: list[Drawing], finish: Callable[[Job], None]) -> None:
        """Tokens past a reply's end are thrown away."""
        steps, feeds = min(_STEPS_AT_A_TIME, *(job.room_left for job in jobs)), [job.feeds(0)[0] for job in jobs]
        keys = np.array([[0] * steps if self._how.greedy else job.noise_keys(steps) for job in jobs]).T
        drawn = runner.run_on(
            feeds, keys, lambda logits, noise: on_device(allowed(logits, runner.call.suppressed), noise, self._how)
        )
        outputs = Outputs(torch.empty(0), lambda _: checked_tokens(drawn.transpose(1, 2, 0)))
        self._distribute([(job, [replace(feed, keep=steps)]) for job, feed in zip(jobs, feeds)], outputs, finish)

    def _pick(self, planned: list[Planned], logits: Tensor) -> list[int]:
        if self._how.greedy:
            return best_tokens(logits)
        keys = [key for job, feeds in planned for key in job.noise_keys(sum(feed.keep for feed in feeds))]
        return drawn_tokens(logits, keys, self._how)

    def _admit(self) -> None:
        runner = self._runner
        if not runner.traits.shares_keys and (self._reading or self._decoding):
            return  # a latecomer could never share a pass with the others
        while self._waiting and len(self._reading) + len(self._decoding) < self._limits.jobs:
            job, latest = self._waiting.popleft(), self._latest
            length = len(job.prompt)
            shared = shared_length(runner, latest, job.prompt, job.keep) if job.variant == self._variant else 0
            room = length + (job.reply_room if job.width == 1 else 0)
            job.lanes = [runner.open(length, room, latest if shared else None, shared)]
            job.lanes[0].variant = self._variant = job.variant
            job.lanes[0].stream = job.stream
            self._reading.append(job)
            if latest is not None:
                runner.close(latest)
            wanted = runner.traits.packs and self._waiting
            self._latest = runner.open(length, 0, replace(job.lanes[0], tokens=job.prompt), length) if wanted else None

    def _decode_steps(self) -> Iterator[Planned]:
        rotary = self._runner.call.rotary
        traits = self._runner.traits
        may_guess = (
            traits.packs and not traits.static and rotary.threshold is None and self._decoding and not self._reading
        )
        spare = max(_GUESS_BUDGET // len(self._decoding) - 1, 0) if may_guess else 0
        for job in self._decoding:
            if rotary.rereads and len(job.lanes[0].tokens) == rotary.threshold:
                job.lanes = [self._reread(lane) for lane in job.lanes]
            yield job, job.feeds(spare)

    def _reread(self, lane: Lane) -> Lane:
        """The same tokens, read with the position scaling of a sequence one token longer."""
        self._runner.close(lane)
        fresh, piece = self._runner.open(len(lane.tokens) + 1), self._runner.traits.piece or self._limits.chunk
        for start in range(0, len(lane.tokens), piece):
            self._runner.forward([Feed(fresh, lane.tokens[start : start + piece], 0)])
        return fresh

    def _prompt_pieces(self) -> Iterator[Planned]:
        """First come, first read: a prompt's shared keys are then written before or in the pass that uses them."""
        budget, kept_budget = self._limits.chunk, self._limits.kept
        for job in self._reading:
            if budget <= 0 or kept_budget <= 0:
                return
            start, first_kept = len(job.lanes[0].tokens), len(job.prompt) - job.keep
            end = start + (self._runner.traits.piece or min(budget, max(first_kept - start, 0) + kept_budget))
            end = min(end, len(job.prompt))
            keep = max(end - max(start, first_kept), 0)
            budget, kept_budget = budget - (end - start), kept_budget - keep
            yield job, [Feed(job.lanes[0], job.prompt[start:end], keep)]

    def _distribute(self, planned: list[Planned], outputs: Outputs, finish: Callable[[Job], None]) -> None:
        row = 0
        for job, feeds in planned:
            rows = range(row, row + sum(feed.keep for feed in feeds))
            row = rows.stop
            if rows:
                job.take(outputs, rows, self._runner)
            if job.done:
                self._finished_tokens += len(job.lanes[0].tokens)
                for lane in job.lanes:
                    self._runner.close(lane)
                finish(job)
        going = [job for job in (*self._decoding, *self._reading) if not job.done]
        self._reading = deque(job for job in going if len(job.lanes[0].tokens) < len(job.prompt))
        self._decoding = [job for job in going if len(job.lanes[0].tokens) >= len(job.prompt)]
