"""Makes the model's own torch calls independent of the number of rows, for modules that have no kernel here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from deburr.engine.cpu import arrays, products

# torch computes these with one formula in whole vectors and another in the remainder.
_TWO_FORMULAS = {functional.silu, functional.gelu, functional.softplus, functional.mish, torch.sigmoid, Tensor.sigmoid}
_MATRIX_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm}
_VECTOR_PAIR = 64
_GRAIN = 32768  # torch gives a thread at least this many elements


def _in_whole_vectors(function: Callable[..., Tensor], values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    count = values.numel()
    share = count + -count % _VECTOR_PAIR
    while share % (_VECTOR_PAIR * min(torch.get_num_threads(), -(-share // _GRAIN) or 1)):  # whole for each thread too
        share += _VECTOR_PAIR
    flat = values.reshape(-1)
    flat = flat.contiguous() if share == count else functional.pad(flat, (0, share - count))
    return function(flat, *args, **kwargs)[:count].view(values.shape)


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return weight.ndim == 2 and inputs.numel() > 0 and inputs.dtype == weight.dtype and products.available(weight.dtype)


class RowInvariance(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs and _suits_onednn(*args[:2]):
            return products.linear(*args)
        if func in _MATRIX_PRODUCTS and not kwargs and _suits_onednn(*args):
            return products.linear(args[0], args[1].t())
        if func in _MATRIX_PRODUCTS and not kwargs and args[1].ndim == 3 and _suits_onednn(args[1], args[0]):
            return products.linear(args[1].mT, args[0]).mT
        if func is torch.addmm and not kwargs and args[0].ndim == 1 and _suits_onednn(*args[1:]):
            return products.linear(args[1], args[2].t(), args[0])
        if func in _TWO_FORMULAS and args and arrays.serves(args[0]) and not kwargs.get("inplace"):
            return _in_whole_vectors(func, *args, **kwargs)
        return func(*args, **kwargs)
