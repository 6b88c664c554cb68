"""Matrix products whose result for a row does not depend on how many rows there are. None copies a weight."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from deburr.engine.cpu import arrays, matmul

_PARTS = 3


@cache
def available(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return Direct([weight], bias)(inputs) if Direct.suits(weight) else _onednn(inputs, weight, bias)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.numel() == inputs.shape[-1]:  # a single row takes another kernel, which adds in another order
        return _onednn(torch.stack((inputs, inputs)), weight, bias)[0]
    return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")


class Direct:
    """Our own kernel, for up to three weights side by side, or for one stack of experts."""

    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None = None) -> None:
        parts = [arrays.array(weight.detach().flatten(0, -2)) for weight in weights]
        self._dtype, self._width = parts[0].dtype, weights[0].shape[-1]
        parts += parts[:1] * (_PARTS - len(parts))  # always three, to compile only once
        self._weights = tuple(part.view(np.float32) for part in parts)
        self._count, self._packed = len(weights), np.zeros(_PARTS, bool)
        outputs = sum(weight.shape[-2] for weight in weights)
        self._bias = np.zeros(outputs, np.float32) if bias is None else bias.float().numpy()

    @staticmethod
    def suits(weight: Tensor) -> bool:
        whole = weight.shape[-2] % matmul.PANEL == 0 and weight.shape[-1] * weight.itemsize % (4 * arrays.LANES) == 0
        return whole and weight.is_contiguous() and matmul.available(weight.dtype)

    def pack(self, wanted: bool) -> None:
        """Reorders the weights' own memory, or restores it. Packed, they are faster here and useless to torch."""
        for part in range(self._count):
            if self._packed[part] != wanted:
                matmul.repack(self._weights[part], self._packed[part:], wanted, torch.get_num_threads())

    def rows(self, indices: np.ndarray) -> Tensor:
        """Of the first weight."""
        weight = self._weights[0]
        panels = weight.reshape(-1, weight.shape[1], matmul.PANEL)
        found = panels[indices // matmul.PANEL, :, indices % matmul.PANEL] if self._packed[0] else weight[indices]
        return arrays.tensor(np.ascontiguousarray(found).view(self._dtype))

    def __call__(self, inputs: Tensor) -> Tensor:
        return arrays.tensor(self.on_array(arrays.array(inputs.contiguous())))

    def on_array(self, inputs: np.ndarray, bounds: np.ndarray | None = None) -> np.ndarray:
        """The rows between two `bounds` go to one expert."""
        if inputs.dtype != self._dtype or inputs.shape[-1] != self._width:  # the kernel checks nothing
            raise ValueError(f"a {self._dtype} weight of width {self._width} got {inputs.dtype} {inputs.shape}")
        out = np.empty((*inputs.shape[:-1], len(self._bias)), self._dtype)
        bounds = np.array([0, inputs.size // self._width]) if bounds is None else bounds
        words = inputs.reshape(-1).view(np.float32)
        matmul.product(out.reshape(-1), words, bounds, self._weights, self._packed, self._bias, torch.get_num_threads())
        return out


class _OneDNN:
    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self._parts = list(zip(weights, biases))

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = [_onednn(inputs, *part) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def on_array(self, inputs: np.ndarray) -> np.ndarray:
        return arrays.array(self(arrays.tensor(inputs)))


def product(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Direct | _OneDNN:
    """Up to three weights applied to the same input, their outputs side by side."""
    if not all(map(Direct.suits, weights)):
        return _OneDNN(weights, biases)
    return Direct(
        weights, torch.cat([w.new_zeros(len(w)) if bias is None else bias for w, bias in zip(weights, biases)])
    )
