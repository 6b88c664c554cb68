"""One decode step of a fixed shape: it reads fixed buffers, never waits for the host, and is captured on CUDA."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from deburr.batching import is_out_of_memory
from deburr.engine.attention import mask_by, mix, options_of, window_of
from deburr.engine.overrides import overridden
from deburr.engine.runners.calls import ModelCall

log = logging.getLogger(__name__)
_NAME, _STEP = "deburr_decode", "deburr_step"


class DecodeStep:
    def __init__(self, call: ModelCall, cached: Sequence[tuple[Tensor, Tensor]], windows: Sequence[int | None]) -> None:
        self._call, self._cached, self._windows = call, cached, windows
        rows, _, length, _ = cached[0][0].shape
        # By row: its token, its position, the place in the row that it writes, whether it moves on, and its edit.
        self.inputs = torch.zeros(5, rows, dtype=torch.long, device=call.device)
        self.tokens, self.positions, self.places, self.moving, self.variants = self.inputs
        self._keys_at = torch.arange(length, device=call.device)
        self._graph: tuple[Any, Tensor] | None = None
        self._layer = 0
        self._shared: dict[Any, Tensor] = {}  # by all layers of a step

    def prepared(self) -> Any:
        configs = self._call.configs
        changes = [
            (config, *pair) for config in configs for pair in (("_attn_implementation_internal", _NAME), (_STEP, self))
        ]
        return overridden([*changes, (self._call, "variants", self.variants)])

    def __call__(self) -> Tensor:
        """Logits for every row. They are overwritten by the next step."""
        if self._graph is None:
            return self.compute()
        self._graph[0].replay()
        return self._graph[1]

    def compute(self) -> Tensor:
        self._layer, self._shared = 0, {}
        inputs = {"input_ids": self.tokens[:, None], "position_ids": self.positions[:, None]}
        return self._call.model(**inputs, use_cache=False).logits[:, 0]

    def advance(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens)
        self.inputs[1:3] += self.moving

    def capture(self, pool: Any) -> None:
        """Running a step again writes the same keys, so the inputs can be real ones."""
        with torch.cuda.device(self._call.device):
            side, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
            side.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(side):
                    self.compute()  # libraries set themselves up
                    torch.cuda.set_sync_debug_mode("error")
                    self.compute()
            except RuntimeError as error:
                if is_out_of_memory(error) or "synchroniz" not in str(error):
                    raise
                log.debug("This model's step waits for the host, so it is not captured")
                return
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                logits = self.compute()
            self._graph = graph, logits

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any]) -> Tensor:
        """All three are [rows, heads, 1, width]."""
        options = options_of(query, key, window_of(module, self._windows, self._layer), **given)
        keys, values = self._cached[self._layer]
        self._layer += 1
        for store, new in ((keys, key), (values, value)):
            store.scatter_(2, self._places(new), new if new.dtype == store.dtype else new.to(store.dtype))
        folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        mixed = mix(folded, keys, values, self._mask(options.window, keys.dtype), options, new=1)
        return mixed.reshape(len(query), 1, query.shape[1], -1)

    def _places(self, like: Tensor) -> Tensor:
        name = "places", like.shape[1], like.shape[3]
        if name not in self._shared:
            self._shared[name] = self.places.view(-1, 1, 1, 1).expand(like.shape)
        return self._shared[name]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._shared:
            self._shared[window] = mask_by(self.positions.view(-1, 1, 1, 1) - self._keys_at, window, dtype)
        return self._shared[window]


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
    step: DecodeStep = getattr(module.config, _STEP)
    return step.attend(module, query, key, value, given | {"attention_mask": attention_mask}), None


AttentionInterface.register(_NAME, _attention)
