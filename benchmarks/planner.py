"""Wasted work under steady and changing memory, on a simulated device: python -m benchmarks.planner"""

from collections.abc import Callable

import torch
from accelerate.utils import find_executable_batch_size, memory

from benchmarks.common import row
from deburr.batching import BatchPlanner, planner

ITEMS, CALLS = 100, 200
ROOMS: dict[str, Callable[[float], int]] = {
    "steady: room for 37": lambda progress: 37,
    "changing: 100, 12, 100, 37": lambda progress: (100, 12, 100, 37)[int(progress * 4)],
}


class Device:
    def __init__(self) -> None:
        self.room = self.failures = self.batches = self.items = 0

    def __call__(self, batch: list[int]) -> list[int]:
        self.items += len(batch)
        if len(batch) > self.room:
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.batches += 1
        return batch

    def in_batches(self, size: int) -> None:
        for start in range(0, ITEMS, size):
            self(list(range(start, min(start + size, ITEMS))))


def deburr(device: Device) -> Callable[[], object]:
    shared = BatchPlanner()
    return lambda: shared.map(device, range(ITEMS))


def accelerate_kept(device: Device) -> Callable[[], object]:
    return find_executable_batch_size(device.in_batches, ITEMS)


def accelerate_afresh(device: Device) -> Callable[[], object]:
    return lambda: accelerate_kept(device)()


def doubling_probe(device: Device) -> Callable[[], object]:
    size = 1
    try:
        while size < ITEMS:
            device([0] * 2 * size)
            size *= 2
    except torch.OutOfMemoryError:
        pass
    return lambda: device.in_batches(size)


def main() -> None:
    planner.release_memory = memory.clear_device_cache = lambda **_: None  # there is nothing to free
    row("memory", "method", "failed attempts", "items wasted", "batches run", "calls lost", header=True)
    for label, room in ROOMS.items():
        for method in (deburr, accelerate_kept, accelerate_afresh, doubling_probe):
            device, lost = Device(), 0
            device.room = room(0)
            call = method(device)
            for number in range(CALLS):
                device.room = room(number / CALLS)
                try:
                    call()
                except torch.OutOfMemoryError:
                    lost += 1
            wasted = device.items - ITEMS * (CALLS - lost)
            row(
                label,
                method.__name__.replace("_", ", ", method is not doubling_probe).replace("_", " "),
                device.failures,
                wasted,
                device.batches,
                lost,
            )


if __name__ == "__main__":
    main()
