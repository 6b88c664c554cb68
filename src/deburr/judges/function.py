"""The user's own function as a judge."""

import numbers
from collections.abc import Iterator, Sequence

import numpy as np

from deburr.errors import InputError
from deburr.files import digest
from deburr.habits.finding import Exchange
from deburr.judges.judge import Judge
from deburr.user_code import code_digests, load_function

ENTRY_POINT_GROUP = "deburr.judges"


class FunctionJudge(Judge):
    def __init__(self, reference: str) -> None:
        self._function = load_function("judge", reference, ENTRY_POINT_GROUP, "prompt", "reply")
        self._name = reference.rpartition(":")[2]
        super().__init__({"function": self._name, "digest": digest(code_digests(self._function))})

    def scores(self, exchanges: Sequence[Exchange]) -> Iterator[tuple[int, float]]:
        for index, (prompt, reply) in enumerate(exchanges):
            # A function that works on words need not expect a reply without any. That one fails as empty.
            yield index, self._score(prompt, reply) if reply.strip() else 0.0

    def _score(self, prompt: str, reply: str) -> float:
        try:
            value = self._function(prompt, reply)
        except Exception as error:
            problem = f"failed with {type(error).__name__}: {error}"
            raise InputError(f"judge {self._name} {problem}, on the reply {reply[:200]!r}") from error
        if not (isinstance(value, numbers.Real | np.bool_) and 0 <= float(value) <= 1):
            raise InputError(f"judge {self._name} must return a bool or a number from 0 to 1, not {value!r:.80}")
        return float(value)
