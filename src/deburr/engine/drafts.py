"""Guesses at a reply's next tokens. The model checks a whole guess in one pass, so a guess never changes a reply."""

from collections.abc import Sequence

_CONTEXTS = (4, 2)


class Drafter:
    """Looks the latest tokens up in earlier replies to the same prompt, in the prompt and in the reply so far."""

    def __init__(self, prompt: list[int], earlier: Sequence[Sequence[int]]) -> None:
        self._following: dict[tuple[int, ...], int] = {}
        self._learn(prompt, 0)
        for reply in earlier:
            self._learn([*prompt[-max(_CONTEXTS) :], *reply], 0)
        self._known = len(prompt)

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        self._learn(tokens, self._known)
        self._known = len(tokens)
        tail, guess = tokens[-max(_CONTEXTS) :], list[int]()
        while len(guess) < limit:
            found = (self._following.get(tuple(tail[-size:])) for size in _CONTEXTS)
            token = next((token for token in found if token is not None), None)
            if token is None:
                break
            tail.append(token)
            guess.append(token)
        return guess

    def _learn(self, tokens: list[int], start: int) -> None:
        for size in _CONTEXTS:
            for end in range(max(start, size), len(tokens)):
                self._following[tuple(tokens[end - size : end])] = tokens[end]
