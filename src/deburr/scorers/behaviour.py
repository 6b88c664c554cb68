"""Which replies show a behaviour, and which avoid it only by being broken."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from deburr.edit import Subject
from deburr.engine import Engine, Reply
from deburr.markers import Markers
from deburr.scorers.degeneracy import copies, flaw
from deburr.scorers.reasoning import Answers

MARKED = "marked"
_CHECK_ALWAYS, _CHECK_EVERY = 16, 4  # decoding a long reply after every token would cost a tenth of the step
_FLUENCY_TOKENS = 16
_GARBLED_REGRET = 4.0


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    answer: str
    failure: str | None  # "marked", "empty", "looping", "garbled", "copied", or None for a success


class Behaviour:
    def __init__(self, engine: Engine, markers: Sequence[str]) -> None:
        self.markers, self.answers = Markers(markers), Answers(engine)

    def sample(
        self,
        subject: Subject,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        *,
        key: str,
        stop_at_marker: bool = True,
        earlier: Sequence[Sequence[Sequence[int]]] | None = None,
        on_outcome: Callable[[int, Outcome], None] | None = None,
    ) -> list[Outcome]:
        """Replies, each judged by itself. `on_outcome` may raise to stop the rest."""
        opened = [self.answers.opened_by(prompt) for prompt in prompts]
        outcomes: dict[int, Outcome] = {}

        def decided(index: int, tokens: list[int]) -> bool:
            due = len(tokens) <= _CHECK_ALWAYS or len(tokens) % _CHECK_EVERY == 0
            return due and self.markers.certain_in(self.answers.text(opened[index], tokens))

        def on_reply(index: int, reply: Reply) -> None:
            outcomes[index] = self.judge(opened[index], reply)
            if on_outcome is not None:
                on_outcome(index, outcomes[index])

        stop = decided if stop_at_marker else None
        subject.generate(prompts, max_new_tokens, decided=stop, earlier=earlier, on_reply=on_reply, key=key)
        return [outcomes[index] for index in range(len(prompts))]

    def judge(self, opened: str, reply: Reply) -> Outcome:
        answer = self.answers.text(opened, reply.tokens)
        return Outcome(reply, answer, MARKED if self.markers.found_in(answer) else flaw(answer))


def with_copies_failed(prompts: Sequence[list[int]], outcomes: Sequence[Outcome]) -> list[Outcome]:
    # Replies that were cut at a marker all look alike, so they are left out of the comparison.
    texts = [str(index) if outcome.failure else outcome.answer for index, outcome in enumerate(outcomes)]
    copied = copies([str(prompt) for prompt in prompts], texts)
    return [replace(outcome, failure="copied") if copy else outcome for outcome, copy in zip(outcomes, copied)]


def with_nonsense_failed(original: Engine, prompts: Sequence[list[int]], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Word salad looks like text, but the original model finds its tokens far less likely than its own choices."""
    passing = [index for index, outcome in enumerate(outcomes) if outcome.failure is None]
    openings = [outcomes[index].reply.tokens[:_FLUENCY_TOKENS] for index in passing]

    def regret(row: int, logits: Tensor) -> float:
        gaps = logits.amax(-1).float() - logits[range(len(logits)), openings[row]].float()
        return float(gaps.sum()) / max(len(gaps), _FLUENCY_TOKENS // 2)  # one surprising word is no nonsense

    sequences = [prompts[index] + opening[:-1] for index, opening in zip(passing, openings)]
    regrets = original.read(sequences, list(map(len, openings)), regret, key="fluency")
    garbled = {index for index, value in zip(passing, regrets) if value > _GARBLED_REGRET}
    return [
        replace(outcome, failure="garbled") if index in garbled else outcome for index, outcome in enumerate(outcomes)
    ]
