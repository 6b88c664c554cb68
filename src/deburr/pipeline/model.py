"""The base model, loaded when a stage first needs it."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deburr.batching import Attempt, BatchPlanner
from deburr.batching.oom import release_memory
from deburr.config import Batching, Loading, Search
from deburr.data.chat import NO_TEMPLATE, Style
from deburr.edit.projection import NO_EDIT, Edit, Projection, orthonormal
from deburr.edit.space import Site, first_edited_layer
from deburr.errors import InputError
from deburr.export.checkpoint import Checkpoint
from deburr.model.source import ModelSource

# `transformers` takes seconds to import, and a merged export needs none of it.
if TYPE_CHECKING:
    from deburr.edit.live import Subject
    from deburr.engine import Engine
    from deburr.model.writers import Writer


@dataclass
class Model:
    source: ModelSource
    dtype: str
    loading: Loading
    batching: Batching = field(default_factory=Batching)
    style: Style = Style()
    adapter: Path | None = None
    on_attempt: Callable[[Attempt], None] | None = None
    while_loading: Callable[[], AbstractContextManager[None]] = nullcontext

    @cached_property
    def engine(self) -> Engine:
        with self.while_loading():
            from deburr.engine import Engine
            from deburr.model.loading import load_model, load_tokenizer, with_adapter

            batching = self.batching
            planner = BatchPlanner(batching.batch_size, batching.max_memory, batching.wait, on_attempt=self.on_attempt)
            tokenizer = load_tokenizer(self.source, self.loading.trust_remote_code)
            model = load_model(self.source, self.dtype, **dict(self.loading))
            model = model if self.adapter is None else with_adapter(model, self.adapter)
            engine = Engine(model, tokenizer, planner, batching.prefill_chunk, batching.static)
            engine.chat = replace(engine.chat, style=self.style)
            return engine

    def restyle(self, style: Style) -> None:
        self.style = style
        if "engine" in vars(self):
            self.engine.chat = replace(self.engine.chat, style=style)

    @cached_property
    def writers(self) -> list[Writer]:
        from deburr.model.writers import find_writers

        return find_writers(self.engine.model, self.engine.device)

    @property
    def settled_dtype(self) -> str:
        return str(self.engine.model.dtype).removeprefix("torch.") if self.dtype == "auto" else self.dtype

    def unload(self) -> None:
        """Frees the memory, so that another model can take its place."""
        self.dtype = self.settled_dtype
        for name in ("engine", "writers"):
            vars(self).pop(name, None)
        release_memory()

    def other(self, source: ModelSource, adapter: Path | None = None) -> Model:
        """Another checkpoint, loaded in the same way."""
        return replace(self, source=source, dtype=self.settled_dtype, adapter=adapter, while_loading=nullcontext)

    def subject(self, edit: Edit = NO_EDIT) -> Subject:
        from deburr.edit.live import Subject

        return Subject(self.engine, edit, self.writers)

    def random_edit(self, search: Search, strength: float, only: Container[str] | None = None) -> Edit:
        first, chance = first_edited_layer(search, self.writers[-1].layer + 1), torch.Generator().manual_seed(0)
        names = [one.name for one in self.writers if one.layer >= first and (only is None or one.name in only)]
        directions = orthonormal(torch.randn(len(names), 1, self.writers[0].width, generator=chance))
        return Edit({name: Projection(one, strength) for name, one in zip(names, directions)})

    def jittered(self, search: Search) -> Subject:
        """With an edit too slight to matter, which makes the model round differently, as any edit does."""
        strength = torch.finfo(self.engine.model.dtype).eps * self.writers[0].width ** 0.5 / 4
        return self.subject(self.random_edit(search, strength))

    def matrices(self, name: str) -> Iterable[Tensor]:
        return next(writer for writer in self.writers if writer.name == name).matrices()

    def unquantised_writers(self) -> list[Writer]:
        """An adapter is made from the original weights."""
        if "engine" in vars(self) and not self.loading.quantize:
            return self.writers
        from deburr.model.loading import load_model
        from deburr.model.writers import find_writers

        self.unload()
        model = load_model(self.source, "stored", device_map="cpu", trust_remote_code=self.loading.trust_remote_code)
        return find_writers(model, model.device)

    def sites(self, must_merge: bool) -> list[Site]:
        """Each writer, with its place on disk if an edit can be merged there. To merge, only those that have one."""
        checkpoint, sites, refusals = Checkpoint(self.source), [], []
        for one in self.writers:
            site = Site(one.name, one.layer, one.branch, None if one.gain is None else one.gain.tolist())
            try:
                sites.append(replace(site, tensors=checkpoint.place(self.engine.model, one)))
            except InputError as refusal:
                refusals.append(refusal)
                sites += [] if must_merge else [site]
        if {site.layer for site in sites} != {one.layer for one in self.writers}:
            raise refusals[0]
        return sites

    def remarks(self, sites: list[Site]) -> Iterator[str]:
        """What is unusual in how this checkpoint is studied."""
        if not self.engine.tokenizer.chat_template:
            yield NO_TEMPLATE
        if left := sorted({one.name for one in self.writers} - {site.name for site in sites}):
            yield (
                f"{len(left)} modules, such as {left[0]}, are stored in a form that no edit can be merged into, and "
                'are left alone. With export.format = "lora" they are edited too.'
            )
