"""Frozen settings, from a TOML file, `DEBURR_` variables and flags."""

from deburr.config.schema import (
    Batching,
    Config,
    Export,
    Keep,
    Loading,
    PromptSet,
    PromptSource,
    ScorerSpec,
    Search,
    Study,
    Target,
)

__all__ = [
    "Batching",
    "Config",
    "Export",
    "Keep",
    "Loading",
    "PromptSet",
    "PromptSource",
    "ScorerSpec",
    "Search",
    "Study",
    "Target",
]
