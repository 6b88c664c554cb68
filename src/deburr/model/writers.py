"""Finding the modules that write to the residual stream, by following data through one forward pass.

A writer is a weight module whose output reaches its layer's output without passing through another one.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

from deburr.errors import InputError
from deburr.model.layers import decoder_layers, first_tensor

_STREAM = "the layer's input"


@dataclass(frozen=True)
class Writer:
    name: str
    layer: int
    branch: int  # writers that add up to one output, such as routed and shared experts, have the same branch
    axes: dict[str, int]  # for each parameter to edit, the axis that runs along the residual stream
    module: nn.Module
    bias: Tensor | None  # a linear layer's bias, which is never edited
    gain: Tensor | None  # of a norm between the module and the stream
    dtype: torch.dtype  # of its inputs
    width: int  # of the residual stream

    def matrices(self) -> Iterator[Tensor]:
        """The weights as [columns, hidden], however they are quantised or offloaded."""
        module: Any = self.module
        for name, weight in self.parameters():
            if weight.itemsize == 1 or not weight.is_floating_point():  # quantised: ask the module what it computes
                with torch.no_grad():
                    matrix = module.forward(torch.eye(module.in_features, device=weight.device, dtype=self.dtype))
                yield matrix.float() - (0 if self.bias is None else self.bias.to(matrix.device))
            elif not name.endswith("bias"):
                yield weight.movedim(self.axes[name], -1).flatten(0, -2)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        with align_module_device(self.module):
            found = [(name, self.module.get_parameter(name)) for name in self.axes]
        yield from found


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


class _Origins(TorchFunctionMode):
    """For every tensor, the names of the last weight modules that its values went through."""

    def __init__(self) -> None:
        super().__init__()
        self.known = WeakIdKeyDictionary()

    def of(self, value: Any) -> frozenset[str]:
        return frozenset().union(*(self.known.get(tensor, ()) for tensor in _tensors(value)))

    def mark(self, value: Any, origins: frozenset[str]) -> None:
        for tensor in _tensors(value):
            if tensor.is_floating_point():
                self.known[tensor] = origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        shape_only = name in ("type_as", "view_as", "expand_as", "reshape_as", "to")
        if not name.endswith("_like") and not name.startswith("new_"):
            origins = self.of(args[0] if shape_only else (args, kwargs))
            self.mark(args[0] if name == "__setitem__" else result, origins)
        return result


def _holds_matrices(module: nn.Module, recurse: bool) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse))


class OutputHook(ABC):
    """A forward hook for a writer, which may return more than what it writes."""

    def __call__(self, module: Any, args: Any, output: Any) -> Any:
        return self.edited(output) if isinstance(output, Tensor) else (self.edited(output[0]), *output[1:])

    @abstractmethod
    def edited(self, output: Tensor) -> Tensor: ...


def find_writers(model: Any, device: torch.device) -> list[Writer]:
    names = {module: name for name, module in model.named_modules()}
    layers = decoder_layers(model)
    reached, widths, norms = _trace(model, layers, names, device)
    writers = []
    for index, layer in enumerate(layers):
        hidden = widths[names[layer]]
        found = {name for name in reached[layer] - {_STREAM} if widths.get(name, hidden) == hidden}
        # Experts kept as separate modules are not all called by one pass.
        patterns = {re.sub(r"\.\d+(?=\.)", "", name) for name in found}
        branches: list[str] = []
        for inner, module in layer.named_modules():
            name = names[module]
            if name in found or (re.sub(r"\.\d+(?=\.)", "", name) in patterns and inner):
                found.discard(name)
                branch = inner.split(".")[0]
                branches += [] if branch in branches else [branch]
                axes = _axes(name, module, hidden)
                gain = _gain(norms[name], hidden, device, model.dtype) if name in norms else None
                writers.append(
                    Writer(name, index, branches.index(branch), axes, module, _bias(module), gain, model.dtype, hidden)
                )
        if found or not branches:
            culprit = min(found, default=names[layer])
            raise InputError(f"cannot edit {culprit}: no module of it writes to the residual stream in a known way")
    return writers


def _trace(
    model: Any, layers: list[nn.Module], names: dict[nn.Module, str], device: torch.device
) -> tuple[dict[nn.Module, frozenset[str]], dict[str, int], dict[str, nn.Module]]:
    """What reaches each layer's output, each module's output width, and the norm that follows a module."""
    origins = _Origins()
    reached: dict[nn.Module, frozenset[str]] = {}
    widths: dict[str, int] = {}
    norms: dict[str, nn.Module] = {}

    def enter_layer(_: nn.Module, args: Any, kwargs: Any) -> None:
        origins.mark((args, kwargs), frozenset({_STREAM}))

    def leave(module: nn.Module, args: Any, output: Any, is_layer: bool = False) -> None:
        widths[names[module]] = next(_tensors(output)).shape[-1]
        if is_layer:
            reached[module] = origins.of(first_tensor(output))
        else:
            origins.mark(output, frozenset({names[module]}))

    def leave_norm(module: nn.Module, args: Any, output: Any) -> None:
        if _STREAM not in origins.of(args):
            norms.update(dict.fromkeys(origins.of(args), module))

    with ExitStack() as stack, torch.no_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter_layer, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(partial(leave, is_layer=True)))
            for module in layer.modules():
                for name, parameter in module.named_parameters(names[module], recurse=False):
                    if parameter.ndim > 1:  # seen at a layer's output only if it is used without calling its module
                        origins.mark(parameter, frozenset({name}))
                if any(_holds_matrices(child, True) for child in module.children()):
                    continue
                if _holds_matrices(module, False):
                    stack.enter_context(module.register_forward_hook(leave))
                elif "norm" in type(module).__name__.lower():
                    stack.enter_context(module.register_forward_hook(leave_norm))
        with origins:
            model(input_ids=torch.arange(10, 18, device=device)[None], use_cache=False)
    return reached, widths, norms


def _axes(name: str, module: Any, hidden: int) -> dict[str, int]:
    if isinstance(module, nn.Linear | Conv1D):
        return {"weight": 1 if isinstance(module, Conv1D) else 0}
    parameters = dict(module.named_parameters(recurse=False))
    stacked = [key for key, parameter in parameters.items() if parameter.ndim == 3]
    down = [key for key in stacked if "down" in key] or stacked
    if len(down) != 1 or getattr(module, "has_post_expert_norm", False) or isinstance(module, nn.Conv1d):
        raise InputError(f"cannot edit {name}: {type(module).__name__} writes to the residual stream in an unknown way")
    # Experts are [experts, hidden, inner] or its transpose. Where those are equal, the gate's shape is the reverse.
    shapes = [parameters[down[0]].shape[1:], *(parameters[key].shape[:0:-1] for key in stacked if key != down[0])]
    telling = next((shape for shape in shapes if shape[0] != shape[1]), None)
    transposed = getattr(module, "is_transposed", False) if telling is None else telling[0] != hidden
    bias = f"{down[0]}_bias"
    return {down[0]: 2 if transposed else 1} | ({bias: 1} if parameters.get(bias) is not None else {})


def _bias(module: Any) -> Tensor | None:
    if not isinstance(module, nn.Linear | Conv1D) or module.bias is None:
        return None
    with align_module_device(module):
        return module.bias.detach().float().cpu()


def _gain(norm: nn.Module, hidden: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Measured, since families store it in different ways. The probe has mean 0 and variance 1."""
    probe = (torch.arange(hidden, device=device) % 2 * 2 - 1).to(dtype)[None, None]
    with torch.no_grad():
        return ((norm(probe).float() - norm(-probe).float()).cpu() / 2 * probe.float().cpu()).flatten()
