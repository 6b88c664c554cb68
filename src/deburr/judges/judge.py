"""What all judges share: batches, a memory of their answers, and finding where a habit is."""

from collections.abc import Iterator, Sequence

from deburr.errors import DeburrError
from deburr.files import digest
from deburr.habits.finding import Detector, Exchange, Finding
from deburr.habits.locating import located
from deburr.judges.memory import Memory

_QUESTION = """Here is a user's message, and an assistant's reply to it.

<message>
{prompt}
</message>

<reply>
{reply}
</reply>

{question} Answer with Yes or No alone."""


class JudgeFailed(DeburrError):
    """There is no answer for some reply. That stops the run, since it must never count as a pass."""


class Judge(Detector):
    def __init__(self, identity: dict[str, str]) -> None:
        """`identity` is all that its answers depend on."""
        self.identity, self.memory = identity, Memory()

    def scores(self, exchanges: Sequence[Exchange]) -> Iterator[tuple[int, float]]:
        """An index and its score, in any order."""
        raise NotImplementedError

    def find_all(self, exchanges: Sequence[Exchange]) -> list[Finding]:
        keys = [digest([self.identity, *exchange]) for exchange in exchanges]
        known = self.memory.recall(keys)
        if unknown := {key: exchange for key, exchange in zip(keys, exchanges) if key not in known}:
            order, fresh = list(unknown), {}
            try:
                for index, score in self.scores(list(unknown.values())):
                    fresh[order[index]] = score
            finally:  # what was paid for before a failure is kept
                self.memory.add(fresh)
            known = self.memory.recall(keys)
        return [Finding(known[key]) for key in keys]

    def locate_all(self, exchanges: Sequence[Exchange]) -> list[Finding]:
        return located(self.find_all, exchanges)


def asking(question: str, exchange: Exchange) -> str:
    return _QUESTION.format(prompt=exchange[0], reply=exchange[1], question=question.strip())
