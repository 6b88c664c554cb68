"""Position scaling that follows each sequence's own length.

LongRoPE and dynamic NTK pick their frequencies from the largest position in the batch, and dynamic NTK also
remembers earlier calls. Here each token gets the frequencies it would get if its sequence ran alone.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def _thresholds(module: Any) -> Iterator[tuple[int, bool]]:
    """For each kind of scaling in the module: the length past which it applies, and whether it keeps changing."""
    settings = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
    for parameters in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            yield parameters["original_max_position_embeddings"], False
        elif "dynamic" in parameters.get("rope_type", ""):
            yield module.config.max_position_embeddings, True


class RotaryScaling:
    def __init__(self, model: Any) -> None:
        modules = [module for module in model.modules() if hasattr(module, "rope_type") and any(_thresholds(module))]
        kinds = [kind for module in modules for kind in _thresholds(module)]
        self.threshold = min((threshold for threshold, _ in kinds), default=None)
        self.continuous = any(continuous for _, continuous in kinds) or len(set(kinds)) > 1
        # Phi-3's `generate` reads the whole sequence again, with the long factors, when it crosses the threshold.
        preparation = inspect.unwrap(type(model).prepare_inputs_for_generation).__code__
        self.rereads = bool(modules) and "original_max_position_embeddings" in preparation.co_names
        self.forwards = {module: self._per_sequence(module) for module in modules}
        self.lengths = np.empty((0, 0), np.int64)  # for each token of the pass, the length it is scaled for

    def regime(self, length: int) -> int:
        """Lengths with the same regime get the same frequencies."""
        if self.threshold is None or length <= self.threshold:
            return 0
        return length if self.continuous else self.threshold + 1

    def _per_sequence(self, module: nn.Module) -> Callable[..., Any]:
        original = module.forward
        attributes = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}

        def forget() -> None:
            for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                delattr(module, name)
            vars(module).update(attributes)
            module._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})

        def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            regimes = np.vectorize(self.regime)(self.lengths)
            merged: tuple[Tensor, ...] = ()
            for regime in np.unique(regimes).tolist():
                chosen = torch.from_numpy(regimes == regime).to(position_ids.device)
                # One more position tells the module the length; other regimes' tokens must not outrank it.
                positions = nn.functional.pad(position_ids * chosen, (0, 1), value=max(regime - 1, 0))
                forget()
                parts = original(x, positions, *args, **kwargs)
                parts = tuple(part[..., :-1, :] for part in parts)
                merged = tuple(torch.where(chosen[..., None], *pair) for pair in zip(parts, merged or parts))
            forget()
            return merged

        return forward
