"""Finding a model's decoder layers by structure."""

from typing import Any

from torch import Tensor, nn

from deburr.errors import InputError


def first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def decoder_layers(model: Any) -> list[nn.Module]:
    """The largest stack of blocks in the module that owns the token embedding, which leaves out vision towers."""
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    while name:
        name = name.rpartition(".")[0]
        stacks = [module for module in model.get_submodule(name).modules() if isinstance(module, nn.ModuleList)]
        if stacks:
            return list(max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())))
    raise InputError(f"{type(model).__name__} has no stack of decoder layers")
