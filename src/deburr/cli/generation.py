"""`deburr generate` and `deburr bench`."""

import json
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from deburr.batching import BatchPlanner
from deburr.cli.terminal import say
from deburr.data.files import read_conversations
from deburr.decoding import Decoding
from deburr.errors import InputError

if TYPE_CHECKING:
    from deburr.engine import Engine, Reply

_WINDOW = 256  # prompts held at a time, which keeps memory flat for a file of any length
_WAIT_SECONDS = 300


def load_engine(arguments: Namespace, planner: BatchPlanner) -> Engine:
    from deburr.engine import Engine

    options = {
        name: getattr(arguments, name) for name in ("revision", "prefill_chunk", "quantize", "trust_remote_code")
    }
    return Engine.load(arguments.model, arguments.dtype, planner=planner, **options)


def generate(arguments: Namespace) -> None:
    decoding = Decoding.asked(arguments.temperature, arguments.top_p, arguments.top_k, arguments.seed or 0)
    planner = BatchPlanner(arguments.batch_size, arguments.max_memory, _WAIT_SECONDS)
    if not sum(
        1 for _ in read_conversations(arguments.prompts, arguments.column)
    ):  # all of it, so a bad line fails first
        raise InputError(f"{arguments.prompts} has no prompts: it is empty")
    engine = load_engine(arguments, planner)
    from deburr.data.chat import NO_TEMPLATE
    from deburr.data.encoded import encode
    from deburr.engine.noise import Copies

    if not engine.tokenizer.chat_template:
        say(f"warning: {NO_TEMPLATE}", error=True)

    def encoded() -> Iterator[tuple[str, list[int]]]:
        for conversation in read_conversations(arguments.prompts, arguments.column):
            asked = conversation.with_system(arguments.system_prompt)
            yield asked.prompt, encode(engine.chat, asked, "", arguments.max_new_tokens, engine.context_length).tokens

    deque(encoded(), maxlen=0)
    prompts, first, copies = encoded(), 0, Copies()
    while window := list(islice(prompts, max(_WINDOW, planner.batch_size or 0))):
        writer = _InOrder([text for text, _ in window], first)
        batch = [tokens for _, tokens in window]
        samples = None if decoding.greedy else list(map(copies, batch))  # counted over the file, not the window
        engine.generate(
            batch, arguments.max_new_tokens, beams=arguments.beams, samples=samples, on_reply=writer, **vars(decoding)
        )
        first += len(window)


class _InOrder:
    """Prints each reply as soon as all earlier ones are out."""

    def __init__(self, prompts: list[str], first: int) -> None:
        self._prompts, self._first, self._next = prompts, first, 0
        self._ready: dict[int, Reply] = {}

    def __call__(self, index: int, reply: Reply) -> None:
        self._ready[index] = reply
        while self._next in self._ready:
            row = {
                "index": self._first + self._next,
                "prompt": self._prompts[self._next],
                **vars(self._ready.pop(self._next)),
            }
            say(json.dumps(row))
            self._next += 1


def bench(arguments: Namespace) -> None:
    engine = load_engine(arguments, BatchPlanner(max_memory=arguments.max_memory))
    from deburr.engine.speed import measure_speed

    row = "{:>10}  {:>16}  {:>15}  {:>14}".format
    measure_speed(engine, 1, arguments.prompt_tokens, 2)  # compiles, so that no row pays for it
    say(row("batch size", "prefill tokens/s", "decode tokens/s", "peak memory GB"))
    for size in arguments.batch_size or (1, 8, 32, 128):
        speed = measure_speed(engine, size, arguments.prompt_tokens, arguments.max_new_tokens)
        if speed is None:
            say(f"{size:>10}  does not fit in memory")
        else:
            say(row(size, f"{speed.prefill:.0f}", f"{speed.decode:.0f}", f"{speed.peak_bytes / 1e9:.2f}"))
