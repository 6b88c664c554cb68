"""Reading and checking everything a run is given, before any long work."""

import logging
from dataclasses import dataclass
from typing import Any

from deburr.config import Config
from deburr.model.source import ModelSource
from deburr.prompts.sources import PromptSets, named_sources, read_sets
from deburr.scorers.plugins import Plugin
from deburr.study import definition

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    config: Config
    source: ModelSource
    sets: PromptSets | None  # None if the files are gone and the study's stored prompts stand in
    plugins: list[Plugin]

    @classmethod
    def read(cls, config: Config, stored: dict[str, Any] | None = None) -> "Inputs":
        """`stored` is the definition of the study being resumed."""
        paths = [source.path for source in named_sources(config).values() if source.path is not None]
        gone = stored is not None and any(not path.exists() for path in paths)
        if gone:
            log.info("A prompt file is gone, so the study goes on with its stored prompts")
        sets = None if gone else read_sets(config)
        plugins = [Plugin(spec) for spec in config.scorers]
        # A branch on the Hub may have moved since the study began.
        same_model = stored is not None and stored["config"]["model"] == config.model
        revision = config.revision or (stored["revision"] if stored and same_model else None)
        return cls(config, ModelSource.find(config.model, revision), sets, plugins)

    def require_same_as(self, stored: dict[str, Any], dtype: str | None = None) -> Config:
        """Returns the config, with the dtype that the study settled on. `dtype` is that of a model already loaded."""
        config = (
            self.config.model_copy(update={"dtype": stored["dtype"]}) if self.config.dtype == "auto" else self.config
        )
        current = self._defining()
        parts = ("settings", "model", "sources" if self.sets is None else "prompts")
        before, now = (
            {key: value for part in parts for key, value in side[part].items()} for side in (stored, current)
        )
        before["dtype"], now["dtype"] = stored["dtype"], dtype or config.dtype
        definition.require_unchanged(before, now, config.output, shared=config.study.storage is not None)
        return config

    def definition(self, dtype: str) -> dict[str, Any]:
        return self._defining() | {
            "dtype": dtype,
            "revision": self.source.revision,
            "public_name": self.source.public_name,
            "libraries": definition.library_versions(),
            "config": self.config.model_dump(mode="json", exclude={"study", "batching", "output", "scorers"}),
        }

    def _defining(self) -> dict[str, Any]:
        return {
            "settings": definition.settings_of(self.config, self.plugins),
            "model": definition.model_of(self.source),
            "sources": definition.sources_of(self.config),
            "prompts": definition.contents_of(self.sets or {}),
        }
