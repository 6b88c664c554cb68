"""Matrix products whose result for a row does not depend on how many rows there are."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from deburr.engine.cpu import arrays, bfloat16

_TYPICAL_ROWS = 128
_PARTS = 3


@cache
def available(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Direct([weight], bias)(inputs) if _Direct.suits(weight) else _onednn(inputs, weight, bias)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.numel() == inputs.shape[-1]:  # a single row takes another kernel, which adds in another order
        return _onednn(torch.stack((inputs, inputs)), weight, bias)[0]
    return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")


class _Direct:
    """Our own kernel."""

    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None) -> None:
        parts = [arrays.array(weight.detach()).view(np.float32) for weight in weights]
        self._weights = (*parts, *[parts[0]] * (_PARTS - len(parts)))  # always three, to compile only once
        self._bias = np.zeros(sum(map(len, parts)), np.float32) if bias is None else bias.float().numpy()
        self._width, self._count = weights[0].shape[1], len(parts)
        self._packed: tuple[np.ndarray, ...] | None = None

    def pack(self) -> None:
        block = arrays.aligned_bytes(2 * len(self._bias) * self._width).view(np.float32)
        panels = block.reshape(-1, self._width // 2, bfloat16.PANEL)
        parts = [part.reshape(-1, bfloat16.PANEL, part.shape[1]) for part in self._weights[: self._count]]
        torch.cat(
            [torch.from_numpy(part.view(np.int32)).mT for part in parts], out=torch.from_numpy(panels.view(np.int32))
        )
        self._packed = (block.reshape(len(self._bias), -1),) * _PARTS

    def unpack(self) -> None:
        self._packed = None

    @staticmethod
    def suits(weight: Tensor) -> bool:
        whole_panels = len(weight) % bfloat16.PANEL == 0 and weight.shape[1] % (2 * arrays.LANES) == 0
        return weight.dtype == torch.bfloat16 and whole_panels and weight.is_contiguous() and bfloat16.available()

    def __call__(self, inputs: Tensor) -> Tensor:
        return arrays.tensor(self.on_array(arrays.array(inputs.contiguous())))

    def on_array(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.dtype != np.uint16 or inputs.shape[-1] != self._width:  # the kernel checks nothing
            raise ValueError(f"a bfloat16 weight of width {self._width} got {inputs.dtype} {inputs.shape}")
        out = np.empty((*inputs.shape[:-1], len(self._bias)), np.uint16)
        if rows := inputs.size // self._width:
            pairs, weights = inputs.reshape(-1).view(np.float32), self._packed or self._weights
            packed = self._packed is not None
            bfloat16.product(out.reshape(-1), pairs, rows, weights, self._bias, packed, torch.get_num_threads())
        return out


class Product:
    """Up to three weights applied to the same input, their outputs side by side.

    Packing makes a copy that is faster to read. It changes no result, so it can be dropped at any time.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self._parts, self._bias = list(zip(weights, biases)), None
        if any(bias is not None for bias in biases):
            self._bias = torch.cat([w.new_zeros(len(w)) if bias is None else bias for w, bias in self._parts])
        self._direct = _Direct(weights, self._bias) if all(map(_Direct.suits, weights)) else None
        self._packed: Tensor | None = None
        self.packed_bytes = sum(weight.nbytes for weight in weights)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._direct is not None:
            return self._direct(inputs)
        if self._packed is not None:
            return _onednn(inputs, self._packed, self._bias)
        outputs = [_onednn(inputs, *part) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def on_array(self, inputs: np.ndarray) -> np.ndarray:
        return self._direct.on_array(inputs) if self._direct else arrays.array(self(arrays.tensor(inputs)))

    def pack(self) -> None:
        if self._direct is not None:
            self._direct.pack()
        else:
            joined = torch.cat([weight for weight, _ in self._parts])
            self._packed = torch.ops.mkldnn._reorder_linear_weight(joined, _TYPICAL_ROWS)

    def unpack(self) -> None:
        if self._direct is not None:
            self._direct.unpack()
        self._packed = None
