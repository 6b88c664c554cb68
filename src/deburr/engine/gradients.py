"""Logits that autograd has recorded, at a cost that does not grow with the prompt."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from deburr.engine.runners import Runner
from deburr.engine.scheduler import shared_length
from deburr.engine.step import Feed, Lane, Stream


def untracked(runner: Runner, length: int, keep: int) -> int:
    """How many of a sequence's first tokens are read in full but held constant in the gradient."""
    return length - keep if runner.traits.packs else 0


def recorded_logits(
    runner: Runner,
    sequences: Sequence[list[int]],
    keep: Sequence[int],
    chunk: int,
    recompute: bool = False,
    streams: Sequence[Stream] | None = None,
) -> list[Tensor]:
    cuts = [untracked(runner, len(tokens), count) for tokens, count in zip(sequences, keep)]
    order = sorted(range(len(sequences)), key=lambda index: sequences[index][: cuts[index]])
    lanes: list[Lane] = []
    with runner.session(sum(map(len, sequences)), gradients=True):
        latest: Lane | None = None
        for index in order:
            tokens = sequences[index]
            shared = shared_length(runner, latest, tokens, keep[index])
            lanes.append(runner.open(len(tokens), len(tokens), latest if shared else None, shared))
            lanes[-1].stream = streams[index] if streams else None
            latest = replace(lanes[-1], tokens=tokens[: cuts[index]])
        _read(runner, [(lane, sequences[index][: cuts[index]]) for lane, index in zip(lanes, order)], chunk)
        feeds = [Feed(lane, sequences[index][len(lane.tokens) :], keep[index]) for lane, index in zip(lanes, order)]
        with runner.call.unfused(), runner.call.recomputing() if recompute else nullcontext(), torch.enable_grad():
            logits = dict(zip(order, runner.forward(feeds).split([feed.keep for feed in feeds])))
    return [logits[index] for index in range(len(sequences))]


def _read(runner: Runner, starts: Sequence[tuple[Lane, list[int]]], chunk: int) -> None:
    """In order, so that shared keys are written before or in the pass that uses them."""
    while True:
        feeds, room = [], chunk
        for lane, tokens in starts:
            if piece := tokens[len(lane.tokens) :][:room]:
                feeds.append(Feed(lane, piece, 0))
                room -= len(piece)
        if not feeds:
            return
        runner.forward(feeds)
