"""Decides what goes into each pass: decode steps, pieces of prompts, and new jobs as others retire."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from deburr.engine.backends import GeneralBackend
from deburr.engine.jobs import Job, Outputs
from deburr.engine.step import Feed, Lane

# Up to about this many tokens, a pass costs little more than reading the weights, so guesses ride along.
_GUESS_BUDGET = 48
Planned = tuple[Job, list[Feed]]


def tokens_held(job: Job, backend: GeneralBackend) -> int:
    """The most tokens a job can have in the cache."""
    shares_prompt = backend.name != "general" and not backend.rotary.rereads
    return (1 if shares_prompt else job.width) * len(job.prompt) + job.width * job.reply_room


def shared_length(backend: GeneralBackend, earlier: Lane | None, prompt: list[int], keep: int) -> int:
    """How many of the prompt's first tokens can use the keys of a lane that reads `earlier.tokens`."""
    regime = backend.rotary.regime
    if earlier is None or not backend.packs or regime(earlier.prompt_length) != regime(len(prompt)):
        return 0
    limit = min(len(earlier.tokens), len(prompt) - keep)
    return next((index for index in range(limit) if earlier.tokens[index] != prompt[index]), limit)


class Scheduler:
    """Runs jobs, at most `size` at a time, reading at most `chunk` prompt tokens and `kept_limit` outputs a pass."""

    def __init__(self, backend: GeneralBackend, size: int, chunk: int, kept_limit: int, residuals: bool) -> None:
        self._backend, self._size, self._chunk, self._kept_limit = backend, size, chunk, kept_limit
        self._residuals, self._finished_tokens = residuals, 0
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()
        self._decoding: list[Job] = []
        self._latest: Lane | None = None  # keeps the last admitted prompt's keys for the next prompt to share

    def run(self, jobs: Sequence[Job], finish: Callable[[Job], None], gradients: bool = False) -> int:
        """Returns the finished sequences' total length, a measure of work that batching does not change."""
        backend = self._backend
        # In sorted order, a prompt's longest common prefix with any earlier one is with its neighbour.
        self._waiting.extend(sorted(jobs, key=lambda job: job.prompt if backend.packs else [len(job.prompt)]))
        held = sorted((tokens_held(job, backend) for job in jobs), reverse=True)
        with backend.session(sum(held[: self._size + 1]), gradients):
            while self._waiting or self._reading or self._decoding:
                self._admit()
                planned = list(self._decode_steps()) if backend.packs or not self._reading else []
                planned += self._prompt_pieces()
                feeds = [feed for _, job_feeds in planned for feed in job_feeds]
                self._distribute(planned, Outputs(backend.forward(feeds, self._residuals)), finish)
        return self._finished_tokens

    def _admit(self) -> None:
        backend = self._backend
        if backend.name == "general" and (self._reading or self._decoding):
            return  # a latecomer could never share a pass with the others
        while self._waiting and len(self._reading) + len(self._decoding) < self._size:
            job = self._waiting.popleft()
            length = len(job.prompt)
            shared = shared_length(backend, self._latest, job.prompt, job.keep)
            room = length + (job.reply_room if job.width == 1 else 0)
            job.lanes = [backend.open(length, room, self._latest if shared else None, shared)]
            self._reading.append(job)
            if backend.packs:
                if self._latest is not None:
                    backend.close(self._latest)
                self._latest = backend.open(length, 0, replace(job.lanes[0], tokens=job.prompt), length)

    def _decode_steps(self) -> Iterator[Planned]:
        backend = self._backend
        may_guess = backend.packs and backend.rotary.threshold is None and self._decoding and not self._reading
        spare = max(_GUESS_BUDGET // len(self._decoding) - 1, 0) if may_guess else 0
        for job in self._decoding:
            if backend.rotary.rereads and len(job.lanes[0].tokens) == backend.rotary.threshold:
                job.lanes = [self._reread(lane) for lane in job.lanes]
            yield job, job.feeds(spare)

    def _reread(self, lane: Lane) -> Lane:
        """The same tokens, read with the position scaling of a sequence one token longer."""
        self._backend.close(lane)
        fresh, piece = self._backend.open(len(lane.tokens) + 1), self._backend.piece or self._chunk
        for start in range(0, len(lane.tokens), piece):
            self._backend.forward([Feed(fresh, lane.tokens[start : start + piece], 0)])
        return fresh

    def _prompt_pieces(self) -> Iterator[Planned]:
        """First come, first read: a prompt's shared keys are then written before or in the pass that uses them."""
        budget, kept_budget = self._chunk, self._kept_limit
        for job in self._reading:
            if budget <= 0 or kept_budget <= 0:
                return
            start, first_kept = len(job.lanes[0].tokens), len(job.prompt) - job.keep
            end = start + (self._backend.piece or min(budget, max(first_kept - start, 0) + kept_budget))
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
                job.take(outputs, rows, self._backend)
            if job.done:
                self._finished_tokens += len(job.lanes[0].tokens)
                for lane in job.lanes:
                    self._backend.close(lane)
                finish(job)
        read = [job for job in self._reading if len(job.lanes[0].tokens) >= len(job.prompt)]
        self._reading = deque(job for job in self._reading if len(job.lanes[0].tokens) < len(job.prompt))
        self._decoding = [job for job in self._decoding + read if not job.done]
