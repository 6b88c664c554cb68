"""Chooses the fastest runner that gives the model's own answers."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import get_layer_types_and_kwargs

from deburr.batching import is_out_of_memory
from deburr.engine import states
from deburr.engine.rows import Rows
from deburr.engine.runners import WHOLE, Runner
from deburr.engine.runners.cacheless import CachelessRunner
from deburr.engine.runners.calls import ModelCall, on_onednn
from deburr.engine.runners.general import GeneralRunner
from deburr.engine.runners.hybrid import HybridRunner
from deburr.engine.runners.packed import PackedRunner
from deburr.engine.runners.static import StaticRunner
from deburr.engine.step import Feed, Unsupported
from deburr.errors import InputError, NonFiniteError
from deburr.model.residence import is_resident, owns_weights

log = logging.getLogger(__name__)

_ATTENTION = {"full_attention", "sliding_attention", "dummy"}
_RECURRENT = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
_PROBE_LENGTH = 14
# Median error of the centred logits, relative to their size. Half precision differs by about 0.02 from rounding.
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_TOLERANCE = 0.1


@dataclass(frozen=True)
class Footprint:
    """Bytes that a sequence needs, measured while checking the runner."""

    per_token: int
    per_lane: int
    per_logits_row: int


def choose_runner(model: Any, static: bool | None = None) -> tuple[Runner, Footprint]:
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(
        vocabulary // 8, vocabulary // 2, (2, _PROBE_LENGTH), generator=torch.Generator().manual_seed(0)
    )
    expected, refusals = None, []
    for runner in candidates(model, static):
        if expected is None:
            with torch.no_grad():
                expected = model(input_ids=tokens.to(runner.call.device), use_cache=False).logits.float().cpu()
            if expected.isnan().any() or expected.isposinf().any():
                raise NonFiniteError(f"The model's outputs are not finite in {model.dtype}. Try dtype float32.")
        try:
            footprint = _check(runner, tokens.tolist(), expected)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
            refusals.append(f"the {runner.name} path failed on this model: {reason}")
            log.debug("The %s path cannot serve this model", runner.name, exc_info=True)
            continue
        _try_packing(runner, tokens[0].tolist())
        if refusals:
            log.warning("The engine takes a slower way (its %s path), because %s", runner.name, refusals[0])
        else:
            log.info("Engine: %s path", runner.name)
        return runner, footprint
    raise InputError(f"deburr cannot run {type(model).__name__}: {refusals[-1]}")


def candidates(model: Any, static: bool | None = None) -> Iterator[Runner]:
    """By default the static runner is tried for a model that lies wholly on one accelerator."""
    kinds = set(get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))[0])
    fuse = is_resident(model) and on_onednn(model)
    (device, *others), hooked = {one.device for one in model.parameters()}, hasattr(model, "_hf_hook")
    if kinds <= _ATTENTION:
        wanted = device.type != "cpu" if static is None else static
        if wanted and not (others or hooked) and (call := ModelCall(model, invariant=False)).rotary.threshold is None:
            yield StaticRunner(call)
        yield from [PackedRunner(ModelCall(model, fuse=True))] if fuse else []
        yield PackedRunner(ModelCall(model))
    if kinds & _RECURRENT and kinds <= _ATTENTION | _RECURRENT:
        yield HybridRunner(ModelCall(model, fuse))
    yield GeneralRunner(ModelCall(model))
    yield CachelessRunner(ModelCall(model))


def _try_packing(runner: Runner, tokens: list[int]) -> None:
    """Packing must change no bit. It would if a module read another's weight, or two modules shared one."""
    call = runner.call
    if call.fusions is None or not owns_weights(call.model):
        return

    def probe() -> Tensor:
        with runner.session(len(tokens)), call.packed():
            lane = runner.open(len(tokens))
            return torch.cat([runner.forward([Feed(lane, part, 1)]) for part in (tokens[:-1], tokens[-1:])])

    expected, call.may_pack = probe(), True
    call.may_pack = torch.equal(probe(), expected)


def _continues_in_pieces(runner: Runner, tokens: list[int]) -> bool:
    """Some recurrent layers use their state only when given a single token. Poisoning that state shows which."""
    with runner.session(len(tokens)):
        lane = runner.open(len(tokens))
        runner.forward([Feed(lane, tokens[:4], 1)])
        layers = getattr(lane.state[0], "layers", ()) if lane.state else ()
        found = [s for layer in layers for s in getattr(layer, "recurrent_states", {}).values() if s is not None]
        for state in found:
            state.fill_(torch.nan)
        return not found or bool(runner.forward([Feed(lane, tokens[4:], 1)]).isnan().any())


def _check(runner: Runner, sequences: list[list[int]], expected: Tensor) -> Footprint:
    """Reads two sequences in uneven pieces, then token by token, and compares with one plain pass."""
    if not runner.traits.packs and not _continues_in_pieces(runner, sequences[0]):
        runner.traits = replace(runner.traits, piece=WHOLE)
    in_pieces = runner.traits.piece != WHOLE
    cuts = [(0, 4, 11, 12, 13), (0, 6, 10, 11, 12)] if in_pieces else [(0, 11, 12, 13), (0, 10, 11, 12)]
    errors = []
    with runner.session(2 * _PROBE_LENGTH, rows=Rows(2, _PROBE_LENGTH)):
        lanes = [runner.open(_PROBE_LENGTH) for _ in sequences]
        for step in range(len(cuts[0]) - 1):
            spans = [slice(cut[step], cut[step + 1]) for cut in cuts]
            feeds = [Feed(lane, row[span], len(row[span])) for lane, row, span in zip(lanes, sequences, spans)]
            logits = runner.forward(feeds)
            wanted = torch.cat([rows[span] for rows, span in zip(expected, spans)])
            errors.append(_relative_errors(logits.float().cpu(), wanted))
        own_cache = states.size_in_bytes(lanes[0].state[0]) if lanes[0].state else 0
        per_token = runner.bytes_per_token()
    tolerance = _TOLERANCE.get(runner.call.model.dtype, _HALF_TOLERANCE)
    agrees = torch.cat(errors[1:]).median() <= tolerance and torch.cat(errors[-2:]).median() <= tolerance
    if runner.traits.caches and not agrees:
        raise Unsupported("its outputs differ from the model's own")
    if runner.traits.shares_keys:
        return Footprint(per_token, 2 * own_cache, logits[0].nbytes)
    # The model's own cache is copied as it grows, and the probe cannot tell recurrent state from keys.
    return Footprint(3 * own_cache // _PROBE_LENGTH, own_cache, logits[0].nbytes)


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    possible = expected > -1e4  # some models mask tokens with a huge negative logit
    actual, expected = (
        (logits - logits.median(-1, keepdim=True).values).where(possible, 0) for logits in (actual, expected)
    )
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)
