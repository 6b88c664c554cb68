"""`deburr scan`."""

import json
import math
import random
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deburr import ownership
from deburr.batching import BatchPlanner
from deburr.cli.generation import load_engine
from deburr.cli.recipes import SHIPPED, write_all
from deburr.cli.terminal import say, table
from deburr.config import PromptSource
from deburr.data.conversation import Conversation
from deburr.data.sources import read_source
from deburr.data.splits import identity, split_by_seed
from deburr.decoding import USUAL, Decoding
from deburr.errors import InputError
from deburr.files import require_creatable
from deburr.habits.lists import as_line
from deburr.habits.markers import Markers

if TYPE_CHECKING:
    from deburr.measure.scan import Tic

_VARIED, _EACH = ("advice", "favours", "prose", "small-talk", "stories"), 80
_IN_THE_RECIPE = 40  # markers; more go in a file
_LEFT, _LEAST_GOAL = 0.1, 0.05  # of the matches, in the goal that a recipe gets
_MAX_REPLIES = 100_000


def scan(arguments: Namespace) -> None:
    given = {key: value for key in vars(USUAL) if (value := getattr(arguments, key)) is not None}
    decoding, prompts = replace(USUAL, **given), _prompts(arguments)
    _require_sensible(arguments, prompts)
    from deburr.data.chat import Chat, Style
    from deburr.data.encoded import encode
    from deburr.edit.live import Subject
    from deburr.measure.answers import whole_answers
    from deburr.measure.scan import human_frequencies, tics

    human, engine = (
        human_frequencies(arguments.language),
        load_engine(arguments, BatchPlanner(None, arguments.max_memory)),
    )
    engine.chat = Chat(engine.tokenizer, Style(skips_thinking=True))
    some = random.Random(decoding.seed).sample(prompts, min(arguments.replies, len(prompts)))
    count = len(some) if decoding.greedy else arguments.replies
    asked = [some[row % len(some)].with_system(arguments.system_prompt) for row in range(count)]
    tokens = [encode(engine.chat, one, "", arguments.max_new_tokens, engine.context_length).tokens for one in asked]
    replies = [one.text for one in whole_answers(Subject(engine), tokens, arguments.max_new_tokens, decoding)]
    found = tics(asked, replies, human, arguments.top)
    if arguments.json:
        say(json.dumps({"replies": count, "decoding": vars(decoding), "habits": list(map(vars, found))}, indent=1))
    else:
        rows = [
            (f"{one.rate:.0%}", f"{one.ratio:,.0f}x", one.kind, one.text, " ".join(one.example.split()))
            for one in found
        ]
        say(f"{count} replies, {decoding}.\n")
        say(table([("replies", "over-use", "kind", "habit", "example"), *rows]) if found else "Nothing stands out.")
    if arguments.to is not None:
        if not found:
            raise InputError(f"no habit was found, so {arguments.to} was not written. Try more prompts or --replies.")
        write_all(_recipe(arguments, decoding, prompts, found, replies))
        say(f"Wrote {arguments.to} and its prompts. Next: deburr run {arguments.to}", error=arguments.json)


def _prompts(arguments: Namespace) -> list[Conversation]:
    if arguments.prompts is not None:
        return read_source(PromptSource(path=arguments.prompts, column=arguments.column))
    return [one for name in _VARIED for one in random.Random(0).sample(_shipped(name), _EACH)]


def _shipped(name: str) -> list[Conversation]:
    return read_source(PromptSource(path=SHIPPED / "datasets" / f"{name}.txt"))


def _require_sensible(arguments: Namespace, prompts: Sequence[Conversation]) -> None:
    if arguments.replies > _MAX_REPLIES:
        raise InputError(f"--replies is at most {_MAX_REPLIES:,}")
    if arguments.to is not None:
        if arguments.to.suffix != ".toml":
            raise InputError(f"--to names the recipe's file, such as habits.toml, not {arguments.to}")
        ownership.require_ours(arguments.to)
        require_creatable(arguments.to.parent)
        split_by_seed(str(arguments.prompts), prompts, 0, 4)
        for path, content in _prompt_files(arguments.to, prompts).items():
            ownership.require_writable(path, content)


def _prompt_files(recipe: Path, prompts: Sequence[Conversation]) -> dict[Path, bytes]:
    """The target's and the neutral one."""
    taken, sets = set(map(identity, prompts)), map(_shipped, ("questions", *_VARIED))
    neutral = next(filter(None, ([one for one in some if identity(one) not in taken] for some in sets)), [])
    return {
        recipe.with_suffix(f".{name}.jsonl"): _as_file(json.dumps({"messages": one.messages}) for one in some)
        for name, some in (("prompts", prompts), ("neutral", neutral))
    }


def _as_file(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _recipe(
    arguments: Namespace, decoding: Decoding, prompts: list[Conversation], found: list[Tic], replies: list[str]
) -> dict[Path, bytes]:
    """The recipe and the files beside it."""
    markers, files = [one.marker for one in found], _prompt_files(arguments.to, prompts)
    target, neutral = (_toml(path.name) for path in files)
    if len(markers) > _IN_THE_RECIPE:
        path = arguments.to.with_suffix(".markers.txt")
        files[path], listed = _as_file(map(as_line, markers)), _toml(path.name)
    else:
        listed = "\n".join(["[", *(f"    {_toml(one.marker)},  # {one.kind}, {one.rate:.0%}" for one in found), "]"])
    # With many markers, some reply still has one when nine matches in ten are gone.
    matches = sum(len(one.spans) for one in Markers(markers).find_all([("", reply) for reply in replies]))
    goal = max(-math.expm1(-_LEFT * matches / len(replies)), _LEAST_GOAL)
    local = Path(arguments.model).expanduser()
    top = {"model": str(local.resolve()) if local.is_dir() else arguments.model}
    top |= {key: getattr(arguments, key) for key in ("revision", "dtype", "system_prompt", "max_new_tokens")}
    tables = {
        "": top,
        "[decoding]\n": {key: getattr(decoding, key) for key in ("temperature", "top_p", "top_k")},
        "[loading]\n": {key: value for key in ("quantize", "trust_remote_code") if (value := getattr(arguments, key))},
    }
    parts = [
        f"# {ownership.BLANK_SEAL}\n# The habits that `deburr scan` ranked highest. Delete any that should stay.",
        *(
            head + "\n".join(f"{key} = {_toml(value)}" for key, value in keys.items() if value is not None)
            for head, keys in tables.items()
            if keys
        ),
        f"[target]\nprompts = {target}\ngoal_rate = {goal:.2f}\nmarkers = {listed}",
        f"[neutral]\nprompts = {neutral}\n",
    ]
    return files | {arguments.to: "\n\n".join(parts).encode()}


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
