"""Frozen settings, from a TOML file, `DEBURR_` variables and flags."""

from deburr.config.schema import (
    SPLITS,
    Batching,
    Config,
    Export,
    JudgeSpec,
    Keep,
    Loading,
    PromptSet,
    PromptSource,
    Sampling,
    ScorerSpec,
    Search,
    Study,
    Target,
    set_name,
)

__all__ = [
    "SPLITS",
    "Batching",
    "Config",
    "Export",
    "JudgeSpec",
    "Keep",
    "Loading",
    "PromptSet",
    "PromptSource",
    "Sampling",
    "ScorerSpec",
    "Search",
    "Study",
    "Target",
    "set_name",
]
