"""Logits that autograd has recorded, at a cost that does not grow with the prompt."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deburr.engine.runners import Runner
from deburr.engine.scheduler import shared_length
from deburr.engine.step import Feed, Lane

_SHORT, _TRACKED = 96, 64  # tokens before the kept ones


def untracked(runner: Runner, length: int, keep: int) -> int:
    """How many of a long sequence's first tokens are read in full but held constant in the gradient."""
    return length - keep - _TRACKED if runner.traits.packs and length - keep > _SHORT else 0


def recorded_logits(runner: Runner, sequences: Sequence[list[int]], keep: Sequence[int], chunk: int) -> list[Tensor]:
    cuts = [untracked(runner, len(tokens), count) for tokens, count in zip(sequences, keep)]
    # Neighbours share their first keys: the short ones in the recorded pass, the long ones before it.
    order = sorted(range(len(sequences)), key=lambda index: (cuts[index] > 0, sequences[index]))
    feeds: list[Feed] = []
    with runner.session(sum(map(len, sequences)), gradients=True):
        latest: dict[bool, Lane] = {}
        for index in order:
            tokens, cut = sequences[index], cuts[index]
            shared = shared_length(runner, latest.get(cut > 0), tokens, len(tokens) - cut if cut else keep[index])
            lane = runner.open(len(tokens), len(tokens), latest[cut > 0] if shared else None, shared)
            for start in range(shared, cut, chunk):
                runner.forward([Feed(lane, tokens[start : min(start + chunk, cut)], 0)])
            latest[cut > 0] = replace(lane, tokens=tokens[: cut or None])
            feeds.append(Feed(lane, tokens[len(lane.tokens) :], keep[index]))
        with runner.call.unfused(), torch.enable_grad():
            logits = dict(zip(order, runner.forward(feeds).split([feed.keep for feed in feeds])))
    return [logits[index] for index in range(len(sequences))]
