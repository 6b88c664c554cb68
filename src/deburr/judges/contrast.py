"""A judge learned from pairs: a sparse logistic model of the words, marks, layout and length of rejected replies."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from deburr.data.pairs import Pair
from deburr.errors import InputError
from deburr.habits.finding import Exchange
from deburr.habits.phrases import traits_of
from deburr.judges.judge import Judge
from deburr.text import WORD, plain

log = logging.getLogger(__name__)
_BIAS = ""
_MARK = re.compile(r"[^\w\s.,']")
_LENGTHS = sorted({round(1.3**power) for power in range(8, 28)})  # in words
_LEARNT_FROM, _FEATURES = 3000, 2000  # pairs, and their features that differ most often
_STEPS, _SPARSITY, _SHRINKAGE = 600, 0.0005, 0.0005
_RATIO, _KEPT = 3, 0.6  # how much commoner a feature must be on one side; the share of them seen in training
_LEAST_ACCURACY = 0.65


class Contrast(Judge):
    def __init__(self, weights: Mapping[str, float]) -> None:
        super().__init__({})
        self._weights = weights

    def scores(self, exchanges: Sequence[Exchange]) -> Iterator[tuple[int, float]]:
        for index, (_, reply) in enumerate(exchanges):
            total = math.fsum(self._weights.get(feature, 0.0) for feature in _features(reply))
            yield index, (1 + math.tanh(total / 2)) / 2

    def strongest(self) -> list[str]:
        ranked = sorted((name for name in self._weights if name != _BIAS), key=lambda name: -abs(self._weights[name]))
        return [name if self._weights[name] > 0 else f"not {name}" for name in ranked[:8]]


def learn(name: str, pairs: Sequence[Pair], held_out: Sequence[Pair]) -> dict[str, float]:
    """The weights. They are refused unless they also tell apart pairs that they have not seen."""
    sides = [(_features(pair.chosen), _features(pair.rejected)) for pair in pairs[:_LEARNT_FROM]]
    unseen = [("", side) for pair in held_out for side in (pair.chosen, pair.rejected)]
    # The lack of what chosen replies have would excuse a habit that is plainly there, so that is a last resort.
    for weights in (_weights(sides, sign) for sign in (1, -1)):
        accuracy = fmean(found.shown == bool(row % 2) for row, found in enumerate(Contrast(weights).find_all(unseen)))
        if accuracy >= _LEAST_ACCURACY:
            log.info("What the pairs of %s differ in tells %.0f%% of their held-out replies", name, 100 * accuracy)
            return weights
    raise InputError(
        f"{name}.pairs: their words, marks, layout and length tell only {accuracy:.0%} of held-out replies as "
        "chosen or rejected, so the habit cannot be counted in new replies. Add a `judge` or `markers` for that."
    )


def _weights(sides: list[tuple[set[str], set[str]]], sign: int) -> dict[str, float]:
    """Of features of the rejected replies, or with a `sign` of -1 of the chosen ones."""
    lacking, having = ([pair[::sign][side] for pair in sides] for side in (0, 1))
    rare, usual = (Counter(feature for reply in replies for feature in reply) for replies in (lacking, having))
    telling = [feature for feature, count in usual.items() if count > 1 and count >= _RATIO * rare[feature]]
    features = [_BIAS, *sorted(telling, key=lambda one: (rare[one] - usual[one], one))[:_FEATURES]]
    copies = max(_LEARNT_FROM // len(sides), 1)
    present = np.array([[one in reply for one in features] for reply in (*lacking, *having)], np.float32).repeat(
        copies, 0
    )
    labels = np.arange(len(present)) >= len(present) // 2
    # An edit would learn to drop the one feature that a habit is told by, so each must be told from a part.
    present[labels, 1:] *= np.random.default_rng(0).random(present[labels, 1:].shape) < _KEPT
    fitted = _sparse_logistic(present, labels)
    return {feature: round(sign * float(weight), 4) for feature, weight in zip(features, fitted) if weight}


def _features(reply: str) -> set[str]:
    length = len(WORD.findall(reply))
    return {
        _BIAS,
        *(trait.label for trait in traits_of(reply)),
        *(f'"{mark}"' for mark in _MARK.findall(plain(reply, dashes=True))),
        *(f"over {words} words" for words in _LENGTHS if length > words),
    }


def _sparse_logistic(present: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Accelerated proximal gradient. The first column is the bias, which alone may be negative."""
    pace = 4 * len(present) / float((present.T @ present.sum(1)).max())  # a bound on the curvature
    penalised = np.arange(present.shape[1]) > 0
    weights = ahead = np.zeros(present.shape[1], np.float32)
    for step in range(_STEPS):
        errors = ((1 + np.tanh(present @ ahead / 2)) / 2 - labels).astype(np.float32)
        moved = ahead - pace * (errors @ present / len(present) + _SHRINKAGE * penalised * ahead)
        earlier, weights = weights, np.where(penalised, np.maximum(moved - pace * _SPARSITY, 0), moved)
        ahead = (weights + step / (step + 3) * (weights - earlier)).astype(np.float32)
    return weights
