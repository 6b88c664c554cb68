"""Moves a CPU model's weights out of their file's mapping, into memory that the engine may reorder."""

import ctypes
import mmap
import sys
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from deburr.batching.memory import free_host_bytes

CACHE_LINE = 64
_SHARE_OF_MEMORY = 0.7  # a larger model stays mapped, so that the system can page it out
_moved: WeakSet[nn.Module] = WeakSet()


def aligned_bytes(count: int) -> np.ndarray:
    """Starts on a cache line. NumPy asks for huge pages, which are cheaper to touch and to walk than torch's."""
    block = np.empty(count + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:count]


def is_resident(model: nn.Module) -> bool:
    return all(parameter.is_cpu for parameter in model.parameters()) and not hasattr(model, "_hf_hook")


def owns_weights(model: nn.Module) -> bool:
    return model in _moved


def move_into_own_memory(model: Any) -> None:
    """One by one, so that the model is never held twice. Nobody else may have seen its tensors."""
    weights = [one for one in model.parameters() if type(one) is nn.Parameter and one.ndim > 1 and one.is_contiguous()]
    sizes = {weight.data_ptr(): weight.nbytes + -weight.nbytes % CACHE_LINE for weight in weights}
    if not is_resident(model) or sum(sizes.values()) > _SHARE_OF_MEMORY * free_host_bytes():
        return
    unused, copies = aligned_bytes(sum(sizes.values())), dict[int, Tensor]()
    for weight in weights:
        if (address := weight.data_ptr()) not in copies:
            place, unused = torch.from_numpy(unused[: weight.nbytes]), unused[sizes[address] :]
            copies[address] = place.view(weight.dtype).copy_(weight.data.view(-1))
            _release(address, weight.nbytes)
        weight.data = copies[address].view(weight.shape)
    _moved.add(model)


def _release(address: int, size: int) -> None:
    """The pages of a mapped file would count as ours until its last tensor is gone."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
