"""Faster CPU forwards for common building blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention
from transformers.models.qwen3_moe import modeling_qwen3_moe as moe
from transformers.pytorch_utils import Conv1D

from deburr.engine.attention import Options, current_pass
from deburr.engine.cpu import rowwise
from deburr.engine.cpu.arrays import LANES, array, tensor
from deburr.engine.cpu.products import Direct, product
from deburr.engine.overrides import overridden
from deburr.engine.recognition import same_code

Forward = Callable[..., Any]
_SILU = nn.SiLU, SiLUActivation


def _is_rms_norm(module: Any) -> bool:
    return same_code(type(module), llama.LlamaRMSNorm) and module.weight.ndim == 1 and len(module.weight) % LANES == 0


def _plain(*modules: nn.Module) -> bool:
    return all(type(module) is nn.Linear for module in modules)


class Fusions:
    """The replacement forward of each module that has one."""

    def __init__(self, model: Any) -> None:
        self.forwards: dict[nn.Module, Forward] = {}
        self._direct: list[Direct] = []
        self._absorbed: set[nn.Module] = set()
        self._on_arrays: dict[nn.Module, Forward] = {}
        for module in model.modules():
            if module not in self._absorbed and (forward := self._replace(module)):
                self.forwards[module] = forward
        for module in model.modules():
            if (
                same_code(type(module), llama.LlamaDecoderLayer)
                and all(part in self._on_arrays for part in module.children())
                and self.covers(module)
            ):
                self.forwards[module] = self._layer(module)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if isinstance(tied := self.forwards.get(head), Direct) and embedding.weight is head.weight:
            self.forwards[embedding] = _embedding(embedding, tied)

    @contextmanager
    def packed(self) -> Iterator[None]:
        """Meanwhile only these forwards can read the weights."""
        try:
            for one in self._direct:
                one.pack(True)
            yield
        finally:
            for one in reversed(self._direct):
                one.pack(False)

    def covers(self, layer: nn.Module) -> bool:
        """Whether nothing in the layer but its residual additions is left to torch."""
        return all(part in self.forwards or part in self._absorbed for part in layer.modules() if part is not layer)

    def _replace(self, module: Any) -> Forward | None:
        if _plain(module) or type(module) is Conv1D:
            return self._product(module)
        if _is_rms_norm(module):
            norm = self._on_arrays[module] = _norm(module)
            return lambda hidden_states: tensor(norm(array(hidden_states.contiguous())))
        if same_code(type(module), llama.LlamaMLP) and (gate := self._gate(module)):
            self._on_arrays[module] = gate
            return lambda x: module.down_proj(tensor(gate(array(x.contiguous()))))
        if same_code(type(module), moe.Qwen3MoeExperts):
            return self._experts(module)
        attentions = llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention
        if same_code(type(module), *attentions) and (attend := self._attention(module)):
            self._on_arrays[module] = attend

            def forward(hidden_states: Tensor, position_embeddings: Any = None, *_: Any, **__: Any) -> Any:
                return module.o_proj(tensor(attend(array(hidden_states.contiguous()), position_embeddings))), None

            return forward
        return None

    def _layer(self, layer: Any) -> Forward:
        """The same steps, without going back to tensors between them, which is a tenth of a step with few rows."""
        parts = layer.input_layernorm, layer.self_attn, layer.post_attention_layernorm, layer.mlp
        first_norm, attend, second_norm, gate = (self._on_arrays[part] for part in parts)

        def write(module: nn.Module, inputs: np.ndarray) -> Tensor:
            project: Any = self.forwards[module]
            return module(tensor(inputs)) if module._forward_hooks else tensor(project.on_array(inputs))

        def forward(hidden_states: Tensor, *_: Any, position_embeddings: Any, **__: Any) -> Tensor:
            attended = attend(first_norm(array(hidden_states.contiguous())), position_embeddings)
            hidden_states = hidden_states + write(layer.self_attn.o_proj, attended)
            return hidden_states + write(layer.mlp.down_proj, gate(second_norm(array(hidden_states))))

        return forward

    def _product(self, *linears: Any) -> Any:
        weights = [linear.weight.t() if type(linear) is Conv1D else linear.weight for linear in linears]
        self._absorbed.update(linears)
        found = product(weights, [linear.bias for linear in linears])
        self._direct += [found] if isinstance(found, Direct) else []
        return found

    def _experts(self, module: Any) -> Forward | None:
        """Two products for all the experts, on rows sorted by expert."""
        weights = module.gate_up_proj, module.down_proj
        if type(module.act_fn) not in _SILU or not all(map(Direct.suits, weights)):
            return None
        gate_and_up, down = (Direct([weight]) for weight in weights)
        self._direct += gate_and_up, down
        self._absorbed.add(module.act_fn)

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            chosen = top_k_index.numpy().ravel()
            order = chosen.argsort(kind="stable")
            bounds = chosen[order].searchsorted(np.arange(len(weights[0]) + 1))
            rows = array(hidden_states.contiguous())[order // top_k_index.shape[1]]
            written = down.on_array(_gated(gate_and_up.on_array(rows, bounds)), bounds)
            mixed = np.empty(hidden_states.shape, rows.dtype)
            rowwise.weighted_sums(mixed, written, order.argsort(), top_k_weights.float().contiguous().numpy())
            return tensor(mixed)

        return forward

    def _gate(self, module: Any) -> Forward | None:
        """A gated MLP, up to its last projection."""
        gate, up = module.gate_proj, module.up_proj
        if not _plain(gate, up) or type(module.act_fn) not in _SILU or up.out_features % LANES:
            return None
        project = self._product(gate, up)
        self._absorbed.add(module.act_fn)
        return lambda rows: _gated(project.on_array(rows))

    def _attention(self, module: Any) -> Forward | None:
        """Attention, up to its last projection."""
        width, linears = module.head_dim, (module.q_proj, module.k_proj, module.v_proj)
        norms = [module.q_norm, module.k_norm] if same_code(type(module), Qwen3Attention) else []
        if not _plain(*linears) or width % (2 * LANES) or not all(map(_is_rms_norm, norms)):
            return None
        project, like = self._product(*linears), module.q_proj.weight
        self._absorbed.update(norms)
        heads, key_heads = (linear.out_features // width for linear in linears[:2])
        gains = [norm.weight.float().numpy() for norm in norms] or [np.ones(width, np.float32)] * 2
        epsilon = float(norms[0].variance_epsilon) if norms else -1.0

        def forward(rows: np.ndarray, position_embeddings: Any) -> np.ndarray:
            step = current_pass.get()
            options = Options(module.scaling, step.window_of(module))
            keys, values = map(array, step.next_layer(like, key_heads, width, width))
            queries = np.empty((len(step.written), heads, width), rows.dtype)
            cos, sin = (array(part.contiguous()) for part in position_embeddings)
            if cos.size != len(queries) * width:
                raise ValueError("the rotary embedding does not cover whole heads")
            projected = project.on_array(rows)
            rowwise.rotate_and_cache(queries, keys, values, projected, cos, sin, step.written, *gains, epsilon)
            return step.attend_on_cpu(queries, keys, values, options).reshape(*rows.shape[:-1], -1)

        return forward


def _gated(gate_and_up: np.ndarray) -> np.ndarray:
    gated = np.empty((*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2), gate_and_up.dtype)
    rowwise.silu_gate(gated.reshape(-1, gated.shape[-1]), gate_and_up.reshape(-1))
    return gated


def _embedding(module: nn.Module, head: Direct) -> Forward:
    """The module's own forward, on rows taken from a head that may be packed."""

    def forward(tokens: Tensor) -> Tensor:
        with overridden([(module, "weight", head.rows(tokens.numpy().ravel())), (module, "padding_idx", None)]):
            return type(module).forward(module, torch.arange(tokens.numel()).view(tokens.shape))

    return forward


def _norm(module: Any) -> Forward:
    gain, epsilon = module.weight.float().numpy(), float(module.variance_epsilon)

    def forward(rows: np.ndarray) -> np.ndarray:
        out = np.empty_like(rows)
        rowwise.rms_norm(out.reshape(-1), rows.reshape(-1), gain, epsilon)
        return out

    return forward
