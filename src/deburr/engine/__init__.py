"""Prefill, decode, beams, cache and attention around the model's own modules. Knows nothing of studies."""

from deburr.engine.engine import Engine, Reply

__all__ = ["Engine", "Reply"]
