"""From the config's prompt sources to named sets of prompts."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from deburr.config import Config, PromptSet, PromptSource
from deburr.config.schema import SPLITS
from deburr.errors import InputError
from deburr.prompts.files import Located, choose_column, cleaned, read_prompts

MAX_PROMPTS = 100_000
_SPLIT_SHARE, _SPLIT_LIMIT = 4, 100  # search and holdout each get a quarter of a single source, up to 100


@dataclass(frozen=True)
class Prompt:
    text: str
    system_prompt: str
    where: str = field(default="a stored prompt", compare=False)


PromptSets = dict[str, list[Prompt]]  # by names such as "target.fit" and "keep.refusals"


def named_sources(config: Config) -> dict[str, PromptSource]:
    sections = {"target": config.target, "neutral": config.neutral}
    sources = {
        f"{name}.{key}": getattr(section, key) for name, section in sections.items() for key in ("prompts", *SPLITS)
    }
    sources |= {f"keep.{name}.prompts": keep.prompts for name, keep in config.keeps.items()}
    return {name: source for name, source in sources.items() if source is not None}


def read_sets(config: Config) -> PromptSets:
    sets = {
        f"{name}.{split}": prompts
        for name, section in (("target", config.target), ("neutral", config.neutral))
        for split, prompts in _splits(name, section, config).items()
    }
    return sets | {
        f"keep.{name}": read_source(keep.prompts, config.system_prompt) for name, keep in config.keeps.items()
    }


def read_source(source: PromptSource, system_prompt: str) -> list[Prompt]:
    start, stop = (int(end) if end.strip() else None for end in (source.slice or ":").split(":"))
    located = read_prompts(source.path, source.column) if source.path else _hub_dataset(source)
    if (start or 0) >= 0 and (stop or 0) >= 0:  # counted from the front, so the rest need not be read
        located, start, stop = islice(located, start, stop), None, None
    rows = list(islice(located, MAX_PROMPTS + 1))
    if len(rows) > MAX_PROMPTS:
        raise InputError(f"{source.path or source.dataset} has over {MAX_PROMPTS:,} prompts; take a part with `slice`")
    if not rows[start:stop]:
        raise InputError(
            f"{source.path or source.dataset} has no prompts" + (" in that slice" if source.slice else ": it is empty")
        )
    system_prompt = system_prompt if source.system_prompt is None else source.system_prompt
    return [Prompt(source.prefix + text + source.suffix, system_prompt, where) for where, text in rows[start:stop]]


def anchor_prompts(system_prompt: str) -> list[Prompt]:
    """General prompts that keep the fit from disturbing what the user's neutral set does not cover."""
    return read_source(PromptSource(path=Path(__file__).with_name("anchors.txt")), system_prompt)


def _splits(name: str, section: PromptSet, config: Config) -> PromptSets:
    if section.prompts is None:
        return {split: read_source(getattr(section, split), config.system_prompt) for split in SPLITS}
    # Copies of a prompt must not land in two splits, and the order of the file must not matter.
    prompts = sorted(
        set(read_source(section.prompts, config.system_prompt)),
        key=lambda prompt: hashlib.sha256(f"{config.seed}:{prompt.text}".encode()).digest(),
    )
    if len(prompts) < len(SPLITS):
        place = section.prompts.path or section.prompts.dataset
        raise InputError(f"{name}.prompts: {place} needs at least 3 different prompts, for fit, search and holdout")
    size = min(max(len(prompts) // _SPLIT_SHARE, 1), _SPLIT_LIMIT)
    return {"fit": prompts[2 * size :], "search": prompts[:size], "holdout": prompts[size : 2 * size]}


def _hub_dataset(source: PromptSource) -> Iterator[Located]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise InputError(
            f"dataset {source.dataset} needs the `datasets` package: install deburr with its `hub` extra"
        ) from None
    try:
        dataset = load_dataset(source.dataset, split=source.split or "train")
    except Exception as error:  # the library has no common base class for a wrong name, split or format
        raise InputError(f"cannot load dataset {source.dataset}: {str(error).strip().partition(chr(10))[0]}") from error
    values = dataset[dataset.column_names[choose_column(source.dataset, dataset.column_names, source.column)]]
    return cleaned((f"{source.dataset}, row {number}", value) for number, value in enumerate(values, 1))
