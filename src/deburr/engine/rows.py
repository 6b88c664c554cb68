"""A slot cache in which every sequence has a row to itself, so that a decode step reads it in place."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from deburr.engine.slots import SlotCache, index_on
from deburr.engine.step import Lane

_FEW_ROWS, _SHORTEST = 8, 128


@dataclass(frozen=True)
class Rows:
    count: int  # lanes open at once
    length: int  # tokens in the longest


def row_bucket(count: int) -> int:
    return _FEW_ROWS if count <= _FEW_ROWS else max(1 << (count - 1).bit_length(), 4 * _FEW_ROWS)


def length_bucket(length: int) -> int:
    return max(1 << (length - 1).bit_length(), _SHORTEST)


class RowCache(SlotCache):
    """It outlives its sessions. A lane starts with its parent's slots, and copies them only when it has to."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.shape = Rows(0, 0)
        self.row_of: dict[Lane, int] = {}

    @staticmethod
    def shape_for(rows: Rows) -> Rows:
        """A row's last slot takes what a step writes for a row that is idle."""
        return Rows(row_bucket(rows.count), length_bucket(rows.length + 1))

    def start(self, shape: Rows) -> None:
        self.shape, self.row_of = shape, {}
        for stores in self.in_rows(shape.count):
            for store in stores:
                store.zero_()  # masking would not hide a NaN that an earlier call left

    def in_rows(self, count: int) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values: [rows, key heads, length, width]."""

        def view(store: Tensor) -> Tensor:
            return store[:, : count * self.shape.length].unflatten(1, (count, -1)).transpose(0, 1)

        return [(view(keys), view(values)) for keys, values in self.layers]

    def admit(self, lane: Lane, borrowed: np.ndarray) -> None:
        free = set(range(self.shape.count)) - set(self.row_of.values())
        if not free:
            raise AssertionError(f"the cache was planned for {self.shape.count} rows, and more were asked for")
        self.row_of[lane] = min(free)
        lane.slots = np.concatenate((borrowed, self._own(lane)[len(borrowed) :]))

    def dismiss(self, lane: Lane) -> None:
        row = self.row_of.pop(lane)
        self.settle(self.row_of, only_from=row)

    def settle(self, lanes: Iterable[Lane], only_from: int | None = None) -> None:
        """Copies what the lanes have borrowed into their own rows."""
        sources, targets = [], []
        for lane in lanes:
            own = self._own(lane)
            moving = lane.slots != own if only_from is None else lane.slots // self.shape.length == only_from
            if moving.any():
                sources.append(lane.slots[moving])
                targets.append(own[moving])
                lane.slots = np.where(moving, own, lane.slots)
        if sources and self.layers:
            source, target = (index_on(np.concatenate(part), self.layers[0][0].device) for part in (sources, targets))
            for stores in self.layers:
                for store in stores:
                    store.index_copy_(1, target, store.index_select(1, source))

    def _own(self, lane: Lane) -> np.ndarray:
        return self.row_of[lane] * self.shape.length + np.arange(self.shape.length - 1)

    def _allocate(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_zeros(shape)
