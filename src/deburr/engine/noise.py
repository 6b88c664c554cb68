"""The chance in a sampled reply: a function of seed, prompt, sample, position and token, and of nothing else.

So a reply does not depend on its batch, and two models that answer the same prompt meet the same noise.
"""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

from torch import Tensor

STRIDE = 0x9E3779B9
MIXING = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)  # MurmurHash3's finaliser: shifts and factors
SMALLEST, LARGEST = 2.0**-33, 1 - 2.0**-24  # of a uniform, so that its logarithms are finite in float32
UNIT = 2.0**-32
_WORD = 0xFFFFFFFF


def stream(seed: int, prompt: Sequence[int], sample: int) -> bytes:
    return blake2b(f"{seed} {int(sample)} {list(prompt)}".encode(), digest_size=16).digest()


def key(stream: bytes, position: int) -> int:
    return int.from_bytes(blake2b(stream + position.to_bytes(8), digest_size=4).digest())


def hashes(keys: Tensor, tokens: Tensor) -> Tensor:
    """32 random bits for each pair."""
    bits = (tokens * STRIDE + keys) & _WORD
    for shift, factor in MIXING:
        bits = ((bits ^ (bits >> shift)) * factor) & _WORD
    return bits


class Copies:
    """Numbers each prompt by how often it has come before, so that its copies get different samples."""

    def __init__(self) -> None:
        self._seen: Counter[bytes] = Counter()

    def __call__(self, prompt: Sequence[int]) -> int:
        name = stream(0, prompt, 0)
        self._seen[name] += 1
        return self._seen[name] - 1
