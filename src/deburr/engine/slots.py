"""The preallocated key and value cache. A slot holds one token, and any number of sequences may point at it."""

import math

import numpy as np
import torch
from torch import Tensor

from deburr.model.residence import aligned_bytes


class SlotCache:
    def __init__(self, capacity: int, host_bytes_per_token: int = 0) -> None:
        self.capacity = capacity
        self._unused = torch.from_numpy(aligned_bytes(capacity * host_bytes_per_token))
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values: [key heads, slots, width]
        self._users = np.zeros(capacity, np.int32)
        self._free = list(range(capacity - 1, -1, -1))  # handed out in rising order, so that reads are sequential

    def take(self, count: int) -> np.ndarray:
        if count > len(self._free):
            raise AssertionError(f"the cache was planned for {self.capacity} tokens, and more were asked for")
        slots = np.array(self._free[: -count - 1 : -1], np.int64)
        del self._free[len(self._free) - count :]
        self._users[slots] = 1
        return slots

    def share(self, slots: np.ndarray) -> np.ndarray:
        self._users[slots] += 1
        return slots

    def release(self, slots: np.ndarray) -> None:
        self._users[slots] -= 1
        self._free += slots[self._users[slots] == 0][::-1].tolist()

    def layer(self, index: int, like: Tensor, heads: int, key_width: int, value_width: int) -> tuple[Tensor, Tensor]:
        """Shapes are learned from the first pass, so no model's config has to be understood."""
        if index == len(self.layers):
            keys, values = (self._allocate(like, heads, self.capacity, width) for width in (key_width, value_width))
            self.layers.append((keys, values))
        return self.layers[index]

    def _allocate(self, like: Tensor, *shape: int) -> Tensor:
        size = math.prod(shape) * like.itemsize
        if not like.is_cpu or size > len(self._unused):
            return like.new_empty(shape)
        part, self._unused = self._unused[:size], self._unused[size:]
        return part.view(like.dtype).view(shape)

    def bytes_per_token(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers) // max(self.capacity, 1)


def index_on(slots: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(slots).to(device, non_blocking=device.type == "cuda")  # MPS would read it after it is freed
