"""Tensors as the kernels see them. Arrays of uint16 hold bfloat16."""

import numpy as np
import torch

LANES = 16
IMPOSSIBLE = -1e30  # as a logit


def serves(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float32) and not tensor.requires_grad


def array(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous tensor's memory as the kernels see it."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def tensor(values: np.ndarray) -> torch.Tensor:
    """The reverse of `array`."""
    shared = torch.from_numpy(values)
    return shared.view(torch.bfloat16) if shared.dtype == torch.uint16 else shared


def padded(tensor: torch.Tensor, value: float = 0.0) -> torch.Tensor:
    """The tensor, contiguous, with its last dimension filled up to whole vectors."""
    missing = -tensor.shape[-1] % LANES
    return (torch.nn.functional.pad(tensor, (0, missing), value=value) if missing else tensor).contiguous()


def logit_rows(logits: torch.Tensor) -> np.ndarray:
    return array(padded(logits, IMPOSSIBLE))
