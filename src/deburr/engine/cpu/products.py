"""Matrix products through oneDNN, whose result for a row does not depend on how many rows there are."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

_TYPICAL_ROWS = 128


@cache
def available(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if inputs.numel() == inputs.shape[-1]:  # a single row takes another kernel, which adds in another order
        return linear(torch.stack((inputs, inputs)), weight, bias)[0]
    return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")


class Product:
    """One or more weights applied to the same input, their outputs side by side.

    Packing makes a faster copy of the weights. It changes no result, so it can be dropped at any time.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self._parts = list(zip(weights, biases))
        self._packed: tuple[Tensor, Tensor | None] | None = None
        self.size = sum(weight.nbytes for weight in weights)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._packed is not None:
            return linear(inputs, *self._packed)
        outputs = [linear(inputs, *part) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def pack(self) -> None:
        weights = [weight for weight, _ in self._parts]
        joined = weights[0].contiguous() if len(weights) == 1 else torch.cat(weights)
        bias = None
        if any(part is not None for _, part in self._parts):
            bias = torch.cat([weight.new_zeros(len(weight)) if part is None else part for weight, part in self._parts])
        self._packed = torch.ops.mkldnn._reorder_linear_weight(joined, _TYPICAL_ROWS), bias

    def unpack(self) -> None:
        self._packed = None
