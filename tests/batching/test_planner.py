import math
import random
import weakref

import pytest
import torch

from deburr.batching import BatchPlanner
from deburr.batching import planner as planner_module
from deburr.errors import InputError, MemoryExhausted


class Device:
    """Doubles numbers, or runs out of memory when a batch's load is over `room`."""

    def __init__(self, room, load=len):
        self.room, self.load, self.tried, self.failures, self.computed = room, load, [], 0, []

    def __call__(self, batch):
        self.tried.append(len(batch))
        if self.load(batch) > self.room:
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.computed += batch
        return [item * 2 for item in batch]


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr(planner_module, "release_memory", lambda: None)  # thousands of full collections are slow


def padded_load(batch):
    return len(batch) * max(map(len, batch))


def test_walks_down_the_ladder_then_remembers():
    planner, device = BatchPlanner(), Device(30)
    planner.map(device, range(100))
    assert device.tried == [100, 50, 34, 25, 25, 25, 25]
    device.tried.clear()
    planner.map(device, range(100))
    assert device.tried == [25] * 4
    planner.map(device, range(100), key="another kind")
    assert device.tried[4] == 100


def test_a_huge_call_costs_few_failures_and_finds_the_limit():
    device = Device(37)
    assert BatchPlanner().map(device, range(100_000)) == list(range(0, 200_000, 2))
    assert device.failures <= 60
    assert device.tried.count(37) > 2500


@pytest.mark.parametrize("seed", range(40))
def test_any_changing_limit_gives_every_result_once_in_order(seed):
    chance, planner = random.Random(seed), BatchPlanner()
    for _ in range(12):
        items = [f"{index}:" + "x" * chance.randrange(60) for index in range(chance.randrange(1, 200))]
        rungs = {math.ceil(len(items) / n) for n in range(1, len(items) + 1)}
        device = Device(chance.randrange(70, 6000), padded_load)

        def shifting(batch, device=device, items=items, rungs=rungs):
            assert len(batch) in rungs or len(batch) == len(items) - len(device.computed)
            if chance.random() < 0.2:
                device.room = chance.randrange(70, 6000)
            return device(batch)

        assert planner.map(shifting, items) == [item * 2 for item in items]
        assert sorted(device.computed) == sorted(items)


@pytest.mark.parametrize("room", [1, 7, 30, 60])
def test_grows_back_without_failing_on_every_call(room):
    planner, device = BatchPlanner(), Device(room)
    planner.map(device, range(100))
    device.failures = 0
    for _ in range(60):
        planner.map(device, range(100))
    assert device.failures <= 8
    device.room = 100
    for _ in range(20):
        planner.map(device, range(100))
    assert device.tried[-1] == 100


def test_short_prompts_teach_long_ones_by_load():
    planner, device = BatchPlanner(), Device(500, padded_load)
    planner.map(device, ["x" * 10] * 100)
    device.tried.clear()
    planner.map(device, ["x" * 100] * 100)
    assert device.tried[0] <= 10
    device.tried.clear()
    planner.map(device, ["x" * 10] * 100)
    assert 50 in device.tried


@pytest.mark.parametrize(("seconds", "fastest"), [(lambda n: n * (3 if n > 30 else 1), 25), (lambda n: 50 + n, 100)])
def test_learns_the_fastest_size_from_real_calls(monkeypatch, seconds, fastest):
    clock, sizes, planner = [0.0], [], BatchPlanner()
    monkeypatch.setattr(planner_module.time, "perf_counter", lambda: clock[0])

    def work(batch):
        sizes.append(len(batch))
        clock[0] += seconds(len(batch))
        return batch

    for _ in range(15):
        planner.map(work, range(100))
    assert set(sizes[-4:]) == {fastest}


def test_frees_the_failed_attempt_before_trying_again():
    alive = []

    def work(batch):
        assert not any(reference() is not None for reference in alive)
        tensor = torch.zeros(1)
        alive.append(weakref.ref(tensor))
        if len(batch) > 2:
            torch.empty(1 << 60, dtype=torch.uint8)  # a real failure of the CPU allocator
        return batch

    assert BatchPlanner().map(work, range(8)) == list(range(8))


def test_drops_caches_then_shrinks_then_waits_then_stops():
    steps, planner = [], BatchPlanner(wait=0.05)
    planner.allow_cache(1, lambda: steps.append("cache"))

    def work(indices, size, finish):
        steps.append(size)
        if "cache" in steps:
            assert not planner.allow_cache(1, list)
        raise MemoryError

    def shrink():
        steps.append("shrink")
        return steps.count("shrink") == 1

    with pytest.raises(MemoryExhausted, match="not even one"):
        planner.run(work, [1, 1], "test", shrink=shrink)
    assert steps[:8] == [2, 1, "cache", 1, "shrink", 1, "shrink", 1]


def test_goes_on_when_memory_returns_during_the_wait():
    device = Device(0)

    def work(batch):
        device.room = 0 if device.failures < 6 else 9
        return device(batch)

    assert BatchPlanner(wait=0.5).map(work, [1, 2]) == [2, 4]


def test_predicts_from_max_memory_without_failing():
    planner, device = BatchPlanner(max_memory="2kB"), Device(100)
    planner.used_bytes = lambda: 1000
    planner.map(device, range(100), item_bytes=lambda _: 30)
    assert device.tried == [25] * 4
    with pytest.raises(MemoryExhausted, match="max_memory"):
        planner.map(device, range(3), item_bytes=lambda _: 5000)


def test_items_of_equal_length_are_summed_by_their_own_bytes():
    planner, sizes, loads = BatchPlanner(max_memory=1000), [1, 800, 1, 400, 400, 1, 700, 1], []
    planner.used_bytes = lambda: 0
    assert planner.map(lambda batch: loads.append(sum(batch)) or batch, sizes, item_bytes=int) == sizes
    assert max(loads) <= 1000 < sum(loads)
    with pytest.raises(MemoryExhausted, match=r"\(index 2\): it needs about 9,4\d\d bytes.*max_memory"):
        planner.map(list, [1, 1, 8000, 1], item_bytes=int)


def test_an_item_that_raises_alone_is_named_with_the_error():
    def work(batch):
        if "b" in batch:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return batch

    with pytest.raises(MemoryExhausted, match=r"\(index 1\): RuntimeError: CUDA out of memory. Tried"):
        BatchPlanner().map(work, ["a", "b", "c"])


def test_other_errors_and_wrong_counts_get_through():
    with pytest.raises(ZeroDivisionError):
        BatchPlanner().map(lambda batch: [1 / 0], [1])
    with pytest.raises(ValueError, match="1 results for 2"):
        BatchPlanner().map(lambda batch: [1], [1, 2])


def test_empty_input_and_the_ceiling():
    device = Device(100)
    assert BatchPlanner().map(device, []) == []
    BatchPlanner(batch_size=8).map(device, range(20))
    assert device.tried == [7, 7, 6]


@pytest.mark.parametrize(
    "limits", [{"batch_size": 0}, {"batch_size": 2.5}, {"max_memory": "lots"}, {"max_memory": 0}, {"wait": -1}]
)
def test_nonsensical_limits_are_refused(limits):
    with pytest.raises(InputError):
        BatchPlanner(**limits)
