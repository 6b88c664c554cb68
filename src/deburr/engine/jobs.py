"""One state object per prompt: what it feeds the model next, and what it makes of the answer."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from deburr.engine import noise
from deburr.engine.drafts import Drafter
from deburr.engine.logits import top_tokens
from deburr.engine.runners import Runner
from deburr.engine.step import Feed, Lane, Stream


class Outputs:
    """A pass's outputs. Tokens are picked for all rows at once, when the first job asks."""

    def __init__(self, rows: Tensor, pick: Callable[[Tensor], list[int]], suppressed: Tensor | None = None) -> None:
        self.rows, self._pick, self._suppressed = rows, pick, suppressed
        self._candidates: list[list[tuple[float, int]]] = []

    @cached_property
    def tokens(self) -> list[int]:
        return self._pick(allowed(self.rows, self._suppressed))

    def candidates(self, count: int) -> list[list[tuple[float, int]]]:
        if not self._candidates:
            # As in `transformers`, a beam's scores are normalised before any token is suppressed.
            rows = (
                self.rows if self._suppressed is None else allowed(self.rows.float().log_softmax(-1), self._suppressed)
            )
            scores, tokens = top_tokens(rows, min(count, rows.shape[1]), normalise=self._suppressed is None)
            self._candidates = [list(zip(*row)) for row in zip(scores.tolist(), tokens.tolist())]
        return self._candidates


def allowed(rows: Tensor, suppressed: Tensor | None) -> Tensor:
    if suppressed is None:
        return rows
    return rows.index_fill_(1, suppressed.to(rows.device), torch.finfo(rows.dtype).min / 4)


class Job:
    keep = 1  # how many of the prompt's last tokens need an output
    width = 1  # lanes at most
    variant = 0  # which of several edits it meets
    reply_room = 0  # tokens a lane may add after the prompt
    stream: Stream | None = None  # of the prompt, if it is known

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.lanes: list[Lane] = []
        self.result: Any = None
        self.done = False

    def feeds(self, spare: int) -> list[Feed]:
        """The next decode step, with up to `spare` guessed tokens."""
        raise NotImplementedError

    def noise_keys(self, count: int) -> list[int]:
        raise NotImplementedError

    def take(self, outputs: Outputs, rows: range, runner: Runner) -> None:
        """Use the outputs of this job's feeds."""
        raise NotImplementedError

    def take_result(self) -> Any:
        """Hands the result over, and lets go of what the job gathered on the way."""
        result, self.result, self.lanes = self.result, None, []
        return result


class Reading(Job):
    """Collects the outputs at a sequence's last `keep` tokens, and reduces them."""

    def __init__(self, prompt: list[int], keep: int, reduce: Callable[[Tensor], Any]) -> None:
        super().__init__(prompt)
        self.keep, self._reduce = keep, reduce
        self._pieces: list[Tensor] = []

    def take(self, outputs: Outputs, rows: range, runner: Runner) -> None:
        self._pieces.append(outputs.rows[rows.start : rows.stop])
        if sum(map(len, self._pieces)) == self.keep:
            self.result, self.done = self._reduce(torch.cat(self._pieces)), True
            self._pieces.clear()


class Streaming(Job):
    """Takes a sequence's stream from the memo that is recording it."""

    def take(self, outputs: Outputs, rows: range, runner: Runner) -> None:
        self.result, self.done = runner.call.memo.stream_of(self.lanes[0]), True


class Drawing(Job):
    """A reply, token by token. Its noise depends on the position alone, so guesses are as exact as when greedy."""

    def __init__(
        self,
        prompt: list[int],
        limit: int,
        end_tokens: frozenset[int],
        decided: Callable[[list[int]], bool] | None = None,
        earlier: Sequence[Sequence[int]] = (),
        stream: bytes = b"",
    ) -> None:
        super().__init__(prompt)
        self.reply_room, self._end_tokens, self._decided, self._earlier = limit, end_tokens, decided, earlier
        self._stream = stream
        self._reply: list[int] = []
        self._guess: list[int] = []
        self._guess_length = 2

    @cached_property
    def _drafter(self) -> Drafter:
        return Drafter(self.prompt, self._earlier)

    @property
    def room_left(self) -> int:
        return self.reply_room - len(self._reply)

    def noise_keys(self, count: int) -> list[int]:
        """For the reply's next `count` positions."""
        return [noise.key(self._stream, len(self._reply) + ahead) for ahead in range(count)]

    def feeds(self, spare: int) -> list[Feed]:
        limit = min(spare, self._guess_length, self.room_left - 1)
        self._guess = self._drafter.guess(self.prompt + self._reply, limit) if limit > 0 else []
        return [Feed(self.lanes[0], [self._reply[-1], *self._guess], 1 + len(self._guess))]

    def take(self, outputs: Outputs, rows: range, runner: Runner) -> None:
        for accepted, row in enumerate(rows):
            token = outputs.tokens[row]
            if token in self._end_tokens:
                return self._finish("end")
            self._reply.append(token)
            if self._decided is not None and self._decided(self._reply):
                return self._finish("decided")
            if len(self._reply) == self.reply_room:
                return self._finish("length")
            if accepted < len(self._guess) and token != self._guess[accepted]:
                del self.lanes[0].tokens[accepted - len(self._guess) :]
                self._guess_length = max(accepted + 1, self._guess_length // 2)
                return None
        self._guess_length = max(self._guess_length, 2 * len(self._guess))
        return None

    def _finish(self, reason: str) -> None:
        self.result, self.done = (self._reply, reason), True
        vars(self).pop("_drafter", None)
